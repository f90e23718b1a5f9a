"""The heads of tasks that need one vector per text, other than the plain classifier."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Layout, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.cross_entropy import cross_entropy
from tencentpretrain.layers.dense import DenseLayers
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.pooling import pooled_rows
from tencentpretrain.targets.base import Read, Target


class PooledTarget(Target):
    """Reads one vector per sequence from every stream."""

    belongs_to_a_task = True

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(name, None, self.config.pooling) for name in batch.streams]


class VectorTarget(PooledTarget):
    """Hands the vectors on, through a sentence model's dense layers if it has any. Its task makes the loss."""

    terms = ("vector",)
    compares_examples = True
    stored_as: ClassVar[dict[str, str]] = {"dense": "dense"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.dense = DenseLayers(config, config.require("hidden_size"))

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        return {"vector": self.dense(states[0])}


class SiameseTarget(PooledTarget):
    """Classifies a pair from its two vectors, their distance and their product."""

    terms = ("cls",)
    stored_as: ClassVar[dict[str, str]] = {"classifier": "classifier"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classifier = nn.Linear(4 * config.side(0).require("hidden_size"), config.require("labels_num"))

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        first, second = states
        return {"cls": self.classifier(torch.cat([first, second, (first - second).abs(), first * second], dim=1))}


class MultitaskTarget(PooledTarget):
    """Sets the logits of all tasks side by side. A label counts on through them, and so also tells its task."""

    terms = ("cls",)
    stored_as: ClassVar[dict[str, str]] = {"hidden": "output_layers_1", "output": "output_layers_2"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.require("hidden_size")
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in config.labels_num_list)
        self.output = nn.ModuleList(nn.Linear(width, count) for count in config.labels_num_list)

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        heads = zip(self.hidden, self.output, strict=True)
        return {"cls": torch.cat([output(hidden(states[0]).tanh()) for hidden, output in heads], dim=1)}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        logits, labels = self.logits(batch, states)["cls"], batch.labels["cls"].values
        tasks = torch.repeat_interleave(torch.tensor(self.config.labels_num_list)).to(labels.device)
        return {"cls": cross_entropy(logits.masked_fill(tasks != tasks[labels, None], -torch.inf), labels)}


class ChoiceTarget(PooledTarget):
    """An example is a sequence per choice, and its label `choices` their number. Logits are -inf past the last."""

    terms = ("choice",)
    stored_as: ClassVar[dict[str, str]] = {"output_layer": "output_layer"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.dropout, self.output_layer = Dropout(config.dropout), nn.Linear(config.require("hidden_size"), 1)

    def reads(self, batch: Batch) -> list[Read]:
        if self.config.pooling == "first":  # The original takes the first state bare, where pooling would weigh it.
            return [Read("src", pooled_rows(batch.streams["src"], "first"))]
        return super().reads(batch)

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        layout = Layout.of(batch.labels["choices"].values.cpu().numpy()).to(states[0].device)
        return {"choice": layout.pad(self.output_layer(self.dropout(states[0]))[:, 0], -torch.inf)}
