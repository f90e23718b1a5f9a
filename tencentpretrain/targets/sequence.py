"""Targets that classify a whole sequence."""

import dataclasses
from typing import ClassVar

from torch import Tensor, nn

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.feed_forward import str2act
from tencentpretrain.layers.norms import build_outer_norm, has_head_bias
from tencentpretrain.layers.pooling import first_and_mean, pool, pooled_rows
from tencentpretrain.runtime.shards import whole
from tencentpretrain.targets.base import Read, Target


class ClsTarget(Target):
    """Pools a sequence, and scores its classes through the layers that `cls_head` names."""

    terms = ("cls",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        labels_num, hidden_size = config.require("labels_num"), config.require("hidden_size")
        self.pooling, head = config.pooling, config.cls_head
        self._adds_mean = head == "with_mean"
        if self._adds_mean and self.pooling != "first":
            raise InputError(
                f"this model's cls_head with_mean pools by itself; for pooling {self.pooling}, add --cls_head affine"
            )
        has_bias = head != "norm" or has_head_bias(config)
        self.linear_1: nn.Module = nn.Identity()
        self.act = str2act["linear"]
        if head not in ("linear", "affine", "with_mean"):
            self.linear_1 = nn.Linear(hidden_size, hidden_size, has_bias)
            self.act = str2act[config.require("hidden_act") if head == "norm" else head]
        self.layer_norm = build_outer_norm(config, hidden_size) if head == "norm" else nn.Identity()
        self.linear_2 = nn.Linear(hidden_size * (2 if self._adds_mean else 1), labels_num, bias=head != "linear")
        if head in ("affine", "with_mean"):  # As Megatron fine-tunes a ViT.
            for parameter in self.linear_2.parameters():
                with whole(parameter):
                    nn.init.zeros_(parameter)

    def reads(self, batch: Batch) -> list[Read]:
        rows = None if self._adds_mean else pooled_rows(batch.streams[batch.output], self.pooling)
        return [Read(batch.output, rows)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        stream = batch.streams[batch.output]
        if self._adds_mean:
            pooled = first_and_mean(states[0], stream)
        else:
            pooled = pool(states[0], stream, self.pooling, self.config.unweighted_pooling)
        return {self.terms[0]: self.linear_2(self.layer_norm(self.act(self.linear_1(pooled))))}


class SpTarget(ClsTarget):
    """Predicts whether the second text follows the first."""

    terms = ("sp",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(dataclasses.replace(config, labels_num=2, pooling="first", cls_head="tanh"))


class ClassifierTarget(ClsTarget):
    """Serves fine-tuned classifiers, whose checkpoints have other names for the same layers."""

    belongs_to_a_task = True
    stored_as: ClassVar[dict[str, str]] = {
        "linear_1": "output_layer_1",
        "layer_norm": "output_layer_norm",
        "linear_2": "output_layer_2",
    }
