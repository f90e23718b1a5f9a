"""FGM and PGD: push the embedding's weights the way that raises the loss, and train there too."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tencentpretrain.config.tasks import AdversaryConfig
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model

Gradients = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Of the whole update's loss, at the weights as they now are."""


class Adversary:
    """Moves the trained embeddings of one model."""

    def __init__(self, config: AdversaryConfig, model: Model) -> None:
        is_fgm = config.adv_type == "fgm"
        self._rounds = 1 if is_fgm else config.pgd_k
        self._step = config.fgm_epsilon if is_fgm else config.pgd_alpha
        self._radius = config.fgm_epsilon if is_fgm else config.pgd_epsilon
        self._weights = [one for name, one in model.named_parameters() if "embedding" in name and one.requires_grad]
        if not self._weights:
            raise InputError("--use_adv pushes the embedding's weights, which this run does not train")

    @contextlib.contextmanager
    def attacking(self, gradients: Gradients) -> Iterator[None]:
        """Keep the weights pushed for the duration, and then put them back."""
        clean = [weight.detach().clone() for weight in self._weights]
        pushes = [torch.zeros_like(weight) for weight in clean]
        try:
            for _ in range(self._rounds):
                for weight, start, push, gradient in zip(
                    self._weights, clean, pushes, gradients(self._weights), strict=True
                ):
                    push += self._step * (gradient / gradient.norm()).nan_to_num(0, 0, 0)
                    push *= (self._radius / push.norm()).nan_to_num(1).clamp(max=1)
                    weight.data.copy_(start + push)
            yield
        finally:
            for weight, start in zip(self._weights, clean, strict=True):
                weight.data.copy_(start)
