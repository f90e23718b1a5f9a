"""Heads that label tokens: tags, and the two ends of an answer."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Layout, LossTerm, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.crf import Crf
from tencentpretrain.targets.base import Read, Target


class TagTarget(Target):
    """A CRF runs over each sequence's labelled rows. Its term counts sequences, whose label `crf` is their length."""

    terms = ("ner",)
    belongs_to_a_task = True
    stored_as: ClassVar[dict[str, str]] = {"output_layer": "output_layer", "crf": "crf"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_layer = nn.Linear(config.require("hidden_size"), config.require("labels_num"))
        self.crf = Crf(config.require("labels_num")) if config.crf_target else None

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, batch.labels["ner"].rows if "ner" in batch.labels else None)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        """Return the scores and, with a CRF, also its best `tags`."""
        scores = self.output_layer(states[0])
        if self.crf is None:
            return {"ner": scores}
        layout, real = _words(batch)
        return {"ner": scores, "tags": layout.unpad(self.crf(layout.pad(scores), real))}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        if self.crf is None:
            return super().loss(batch, states)
        (layout, real), tags, scores = _words(batch), batch.labels["ner"].values, self.output_layer(states[0])
        losses = self.crf(layout.pad(scores), real, layout.pad(tags))
        return {"crf": LossTerm(losses.sum(), len(losses), layout.pad(scores.argmax(1) == tags, True).all(1).sum())}


def _words(batch: Batch) -> tuple[Layout, Tensor]:
    lengths = batch.labels["crf"].values
    layout = Layout.of(lengths.cpu().numpy()).to(lengths.device)
    return layout, torch.arange(layout.longest, device=lengths.device) < lengths[:, None]


class SpanTarget(Target):
    """A sequence's label is a position, so its logits are [B, L], with -inf past its end."""

    terms = ("start", "end")
    belongs_to_a_task = True
    stored_as: ClassVar[dict[str, str]] = {"output_layer": "output_layer"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.output_layer = nn.Linear(config.require("hidden_size"), 2)

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(batch.output, None)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        scores = batch.streams[batch.output].layout.pad(self.output_layer(states[0]), -torch.inf)
        return dict(zip(self.terms, scores.unbind(2), strict=True))
