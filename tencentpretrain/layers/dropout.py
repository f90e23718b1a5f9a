"""Dropout from 16-bit random integers.

On a CPU, torch draws one float per element on one thread, which costs more than the matrix products around it.
Here one 64-bit draw decides four elements. The price is a rate rounded to a multiple of 1/65536.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 1 << 16


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def is_active(self) -> bool:
        return self.training and self.rate > 0

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """residual + dropout(x)"""
        if self.is_active and x.device.type == "cpu":
            dropped_levels = round(self.rate * _LEVELS)
            scale = _LEVELS / (_LEVELS - dropped_levels)
            return _ApplyMask.apply(x, residual, _draw_mask(x.shape, dropped_levels), scale)
        x = F.dropout(x, self.rate) if self.is_active else x
        return x if residual is None else residual + x


def _draw_mask(shape: torch.Size, dropped_levels: int) -> Tensor:
    # Seeded from torch's generator, so that torch.manual_seed and activation checkpointing govern it.
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    levels = generator.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
    # As bytes, not booleans: torch converts those to floats several times faster.
    return torch.from_numpy((levels >= dropped_levels).view(np.uint8)).view(shape)


class _ApplyMask(torch.autograd.Function):
    """Keeps one byte per element for the backward pass, and allocates only its result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _scaled_product(x, keep, scale, x.new_zeros(()) if residual is None else residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (keep,) = ctx.saved_tensors
        grad_x = _scaled_product(grad, keep, ctx.scale, grad.new_zeros(()))
        return grad_x, grad if ctx.needs_input_grad[1] else None, None, None


def _scaled_product(x: Tensor, keep: Tensor, scale: float, base: Tensor) -> Tensor:
    result = keep.to(torch.promote_types(x.dtype, base.dtype))
    return torch.addcmul(base, x, result, value=scale, out=result)
