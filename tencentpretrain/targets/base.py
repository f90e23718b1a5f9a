"""What the model asks of a target."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from tencentpretrain.batch import Batch, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.cross_entropy import cross_entropy


class Read(NamedTuple):
    """Names final states that a target needs: some rows of a stream, or with None all of them."""

    stream: str
    rows: Tensor | None
    pooling: str | None = None
    """Instead of rows, one vector per sequence. Such a read has a pass of its own, which may go in chunks."""


class Target(nn.Module, ABC):
    """Turns the final states that it asks for into logits and loss terms."""

    terms: ClassVar[tuple[str, ...]]
    """The names of its loss terms, which are also those of the labels that it needs."""
    stored_as: ClassVar[dict[str, str]] = {}
    """Top-level checkpoint names of the submodules, for heads that the original keeps outside `target.<name>`."""

    belongs_to_a_task: ClassVar[bool] = False
    """Such a head starts anew unless a checkpoint has all of it. LoRA trains it, and saves it with the adapters."""

    compares_examples: ClassVar[bool] = False
    """Whether an example's loss depends on the others in its batch."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def reads(self, batch: Batch) -> list[Read]:
        """List the states to compute. The model passes them in this order to `logits` and `loss`."""

    @abstractmethod
    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        """Return the scores under the name of each loss term."""

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        """Return the loss terms. Each counts as many items as the batch has labels under its name."""
        logits = self.logits(batch, states)
        return {name: cross_entropy(scores, batch.labels[name].values) for name, scores in logits.items()}

    def forward(self, batch: Batch, states: list[Tensor], predict: bool) -> Terms | dict[str, Tensor]:
        """Return the logits if `predict`, and otherwise the loss terms."""
        # Sharding engines gather a module's weights only for the length of its forward call.
        return self.logits(batch, states) if predict else self.loss(batch, states)
