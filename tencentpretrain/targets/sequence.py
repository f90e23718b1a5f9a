"""Targets that classify a whole sequence."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.pooling import pool, pooled_rows
from tencentpretrain.targets.base import Read, Target


class SequenceTarget(Target):
    def __init__(self, config: ModelConfig, labels_num: int, pooling: str) -> None:
        super().__init__(config)
        self.pooling, hidden_size = pooling, config.require("hidden_size")
        self.linear_1 = nn.Linear(hidden_size, hidden_size)
        self.linear_2 = nn.Linear(hidden_size, labels_num)

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, pooled_rows(batch.streams[batch.output], self.pooling))]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        pooled = pool(states[0], batch.streams[batch.output], self.pooling)
        return {self.terms[0]: self.linear_2(self.linear_1(pooled).tanh())}


class SpTarget(SequenceTarget):
    """Sentence prediction: does the second text follow the first?"""

    terms = ("sp",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, 2, "first")


class ClsTarget(SequenceTarget):
    terms = ("cls",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.require("labels_num"), config.pooling)


class ClassifierTarget(ClsTarget):
    """The head of fine-tuned classifiers."""

    stored_as: ClassVar[Mapping[str, str]] = {"linear_1": "output_layer_1", "linear_2": "output_layer_2"}
