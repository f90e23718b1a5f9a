"""Targets that classify a whole sequence."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.feed_forward import str2act
from tencentpretrain.layers.norms import build_outer_norm, has_head_bias
from tencentpretrain.layers.pooling import pool, pooled_rows
from tencentpretrain.runtime import distributed
from tencentpretrain.targets.base import Read, Target


class SequenceTarget(Target):
    def __init__(self, config: ModelConfig, labels_num: int, pooling: str, head: str) -> None:
        super().__init__(config)
        self.pooling, hidden_size = pooling, config.require("hidden_size")
        has_bias = head == "tanh" or has_head_bias(config)
        is_bare = head in ("linear", "affine")
        self.linear_1 = nn.Identity() if is_bare else nn.Linear(hidden_size, hidden_size, has_bias)
        self.act = torch.tanh if head == "tanh" else str2act["linear" if is_bare else config.require("hidden_act")]
        self.layer_norm = build_outer_norm(config, hidden_size) if head == "norm" else nn.Identity()
        self.linear_2 = nn.Linear(hidden_size, labels_num, bias=head != "linear")
        for parameter in self.linear_2.parameters() if head == "affine" else ():  # As Megatron fine-tunes a ViT.
            with distributed.whole(parameter):
                nn.init.zeros_(parameter)

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, pooled_rows(batch.streams[batch.output], self.pooling))]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        pooled = pool(states[0], batch.streams[batch.output], self.pooling, self.config.unweighted_pooling)
        return {self.terms[0]: self.linear_2(self.layer_norm(self.act(self.linear_1(pooled))))}


class SpTarget(SequenceTarget):
    """Sentence prediction: does the second text follow the first?"""

    terms = ("sp",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, 2, "first", "tanh")


class ClsTarget(SequenceTarget):
    terms = ("cls",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.require("labels_num"), config.pooling, config.cls_head)


class ClassifierTarget(ClsTarget):
    """The head of fine-tuned classifiers."""

    belongs_to_a_task = True
    stored_as: ClassVar[Mapping[str, str]] = {
        "linear_1": "output_layer_1",
        "layer_norm": "output_layer_norm",
        "linear_2": "output_layer_2",
    }
