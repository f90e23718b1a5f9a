"""Heads that label tokens: tags, and the two ends of an answer."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig
from tencentpretrain.targets.base import Read, Target


class TagTarget(Target):
    terms = ("ner",)
    stored_as: ClassVar[Mapping[str, str]] = {"output_layer": "output_layer"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_layer = nn.Linear(config.require("hidden_size"), config.require("labels_num"))

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, batch.labels["ner"].rows if "ner" in batch.labels else None)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        return {"ner": self.output_layer(states[0])}


class SpanTarget(Target):
    """A sequence's label is a position, so its logits are [B, L], with -inf past its end."""

    terms = ("start", "end")
    stored_as: ClassVar[Mapping[str, str]] = {"output_layer": "output_layer"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_layer = nn.Linear(config.require("hidden_size"), 2)

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, None)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        scores = batch.streams[batch.output].layout.pad(self.output_layer(states[0]), -torch.inf)
        return dict(zip(self.terms, scores.unbind(2), strict=True))
