"""Distillation (Hinton et al. 2015), a chunk of rows at a time, so that neither model's logits exist whole."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.layers.logit_chunk import Scoring, capped


class SoftLabels(NamedTuple):
    """A teacher's distribution for each labelled row, as the input and the weights of its output layer.

    The loss is (1 - share) * cross-entropy + share * temperature² * KL(teacher || student).
    """

    features: Tensor  # [N, H]
    weight: Tensor
    bias: Tensor | None
    cap: float | None
    share: float
    temperature: float

    def score(
        self, chunk: Tensor, bias: Tensor | None, targets: Tensor, scoring: Scoring, rows: slice
    ) -> tuple[Tensor, Tensor]:
        """Do as the scorers of `logit_chunk` do, for the student's logits of these `rows`."""
        features, size = self.features[rows], scoring.vocab_size
        chunk[len(features) :] = 0  # These rows only pad the chunk.
        chunk, targets = chunk[: len(features), :size], targets[: len(features)]
        logits = capped(chunk.float() if bias is None else chunk.float() + bias[:size], scoring.cap)
        hits = (logits.argmax(1) == targets).sum()
        log_chances = logits.log_softmax(1)
        hard = -scoring.on_target * log_chances.gather(1, targets[:, None])[:, 0]
        if scoring.smoothing:
            hard -= scoring.on_each * log_chances.sum(1)
        softened = log_chances if self.temperature == 1 else (logits / self.temperature).log_softmax(1)
        taught = self._log_chances(features, size)
        known = taught.shape[1]  # Either table may have spare rows.
        taught_chances = taught.exp()
        divergence = (taught_chances * (taught - softened[:, :known])).sum(1)
        hard_share, soft_share = 1 - self.share, self.share * self.temperature
        gradient = hard_share * (log_chances.exp() - scoring.on_each) + soft_share * softened.exp()
        gradient[:, :known] -= soft_share * taught_chances
        gradient[torch.arange(len(targets), device=targets.device), targets] -= hard_share * scoring.on_target
        if scoring.cap:
            gradient *= 1 - (logits / scoring.cap).square()
        costs = scoring.costs(targets)
        chunk.copy_(gradient * costs[:, None])
        return ((hard_share * hard + soft_share * self.temperature * divergence) * costs).sum(), hits

    def _log_chances(self, features: Tensor, size: int) -> Tensor:
        logits = F.linear(features, self.weight[:size], None if self.bias is None else self.bias[:size])
        return (capped(logits.float(), self.cap) / self.temperature).log_softmax(1)
