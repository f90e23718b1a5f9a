"""Losses of whole answers, and direct preference optimisation on them (Rafailov et al. 2023)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.batch import LossTerm, Terms
from tencentpretrain.targets.language_model import TokenLoss

MARGIN_UNIT = 1e-6
"""A term's tallies are whole numbers, so the margins are added up in this unit."""


def answer_losses(loss: TokenLoss, lengths: Sequence[int]) -> Tensor:
    """Return the summed loss of each run of `lengths` labels. No gradient reaches the output layer."""
    bias = None if loss.bias is None else loss.bias.detach()
    frozen = replace(loss, weight=loss.weight.detach(), bias=bias, smoothing=0.0)
    answers = zip(loss.features.split(list(lengths)), loss.targets.split(list(lengths)), strict=True)
    return torch.stack([replace(frozen, features=features, targets=ids)().total for features, ids in answers])


def margins_of(losses: Tensor, reference: Tensor, beta: float) -> Tensor:
    """Return how much more each chosen answer has gained than its rejected one, given both losses as [pairs, 2]."""
    gains = reference - losses
    return beta * (gains[:, 0] - gains[:, 1])


def preference_terms(loss: TokenLoss, lengths: Tensor, reference: Tensor, beta: float) -> Terms:
    """Return the term `dpo`, for pairs whose answers have `lengths` labels and the `reference` losses, [pairs, 2]."""
    losses = answer_losses(loss, lengths.flatten().tolist()).view(-1, 2)
    margins = margins_of(losses, reference, beta)
    total, margins = -F.logsigmoid(margins).sum(), margins.detach()
    if loss.weight.requires_grad and torch.is_grad_enabled():
        # The output layer's gradient is as large as the layer, so it is made once, when each answer's weight is known.
        slopes = beta * (-margins).sigmoid()
        scales = torch.stack([slopes, -slopes], dim=1).flatten().repeat_interleave(lengths.flatten())
        again = replace(loss, features=loss.features.detach())(gradient_scales=scales).total
        total = total + (again - again.detach())
    tallies = torch.stack([(margins > 0).sum(), (margins.sum() / MARGIN_UNIT).round().long()])
    return {"dpo": LossTerm(total, len(margins), tallies)}
