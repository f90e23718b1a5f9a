"""The contrastive target of dual models: each item must pick its partner out of the batch, in both directions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.runtime import distributed
from tencentpretrain.targets.base import Read, Target
from tencentpretrain.targets.matches import other_matches


class ContrastiveTarget(Target):
    """Scores pairs by their cosine times a learned scale, as in CLIP."""

    terms = ("clr",)
    compares_examples = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        sides = [config.side(0), config.side(1)]
        widths = [side.require("hidden_size") for side in sides]
        if widths[0] != widths[1] and not config.projection:
            raise InputError(f"sides of hidden_size {widths[0]} and {widths[1]} cannot be compared without projection")
        self.poolings = [side.pooling for side in sides]
        self.encoder_0_projection, self.encoder_1_projection = (
            nn.Parameter(torch.randn(width, config.require("feature_size"))) if config.projection else None
            for width in widths
        )
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(f"src_{side}", None, self.poolings[side]) for side in (0, 1)]

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        first, second = self.vectors(states[0], 0), self.vectors(states[1], 1)
        return {"clr": self.logit_scale.exp() * first @ second.T}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        """Score this rank's items against those of all ranks."""
        first, second = self.vectors(states[0], 0), self.vectors(states[1], 1)
        if batch.is_filler:
            first, second = first[:0], second[:0]
        everyone, start = distributed.gather_rows(torch.cat([first, second], dim=1))
        firsts, seconds = everyone.chunk(2, dim=1)
        partners, scale = start + torch.arange(len(first), device=first.device), self.logit_scale.exp()
        # Two pairs that share either half are right for each other in both directions.
        is_right = other_matches(batch, "clr", partners, len(everyone)).scatter(1, partners[:, None], True)
        onward = _picking_loss(scale * first @ seconds.T, is_right)
        back = _picking_loss(scale * second @ firsts.T, is_right)
        return {"clr": LossTerm((onward.total + back.total) / 2, onward.count, onward.correct)}

    def vectors(self, pooled: Tensor, side: int) -> Tensor:
        """Project one side's pooled states, and scale them to unit length."""
        projection = (self.encoder_0_projection, self.encoder_1_projection)[side]
        return F.normalize(pooled if projection is None else pooled @ projection, dim=-1)


def _picking_loss(scores: Tensor, is_right: Tensor) -> LossTerm:
    """Add up the right candidates' chances. Hiding the others would draw every image towards the commonest caption."""
    scores = scores.float()
    losses = scores.logsumexp(1) - scores.where(is_right, -torch.inf).logsumexp(1)
    correct = is_right.gather(1, scores.argmax(1, keepdim=True)).sum()
    return LossTerm(losses.sum(), len(scores), correct)
