"""Dropout from 16-bit random integers.

On a CPU, torch draws one float per element on one thread, which costs more than the matrix products around it.
Here one 64-bit draw decides four elements. The price is a rate rounded to a multiple of 1/65536.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.arithmetic import ceil_div

_LEVELS = 1 << 16


class Dropout(nn.Module):
    """Drops elements in training, and can add a residual in the same pass."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `residual + dropout(x)`."""
        is_active = self.training and self.rate > 0
        if is_active and x.is_cpu:
            dropped_levels = round(self.rate * _LEVELS)
            scale = _LEVELS / (_LEVELS - dropped_levels)
            # Seeded from torch's generator, so that torch.manual_seed and activation checkpointing govern it.
            keep = _draw_mask(torch.randint(1 << 62, ()), list(x.shape), dropped_levels)
            if not torch.compiler.is_compiling():
                return _ApplyMask.apply(x, residual, keep, scale)
            x = x * keep * scale
        elif is_active:
            x = F.dropout(x, self.rate)
        return x if residual is None else residual + x


@torch.library.custom_op("tencentpretrain::draw_mask", mutates_args=())  # So that a compiled graph can call NumPy.
def _draw_mask(seed: Tensor, shape: list[int], dropped_levels: int) -> Tensor:
    count = math.prod(shape)
    levels = np.random.SFC64(int(seed)).random_raw(ceil_div(count, 4)).view(np.uint16)[:count]
    # As bytes, not booleans: torch converts those to floats several times faster.
    return torch.from_numpy((levels >= dropped_levels).view(np.uint8).reshape(shape))


@_draw_mask.register_fake
def _shape_of_mask(seed: Tensor, shape: list[int], dropped_levels: int) -> Tensor:
    return seed.new_empty(shape, dtype=torch.uint8)


class _ApplyMask(torch.autograd.Function):
    """Keeps at most two bytes per element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        if x.dtype.itemsize == 2:  # Converting it twice would cost more than the second byte.
            keep = keep.to(x.dtype)
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _scaled_product(x, keep, scale, x.new_zeros(()) if residual is None else residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (keep,) = ctx.saved_tensors
        grad_x = _scaled_product(grad, keep, ctx.scale, grad.new_zeros(()))
        return grad_x, grad if ctx.needs_input_grad[1] else None, None, None


def _scaled_product(x: Tensor, keep: Tensor, scale: float, base: Tensor) -> Tensor:
    factors = keep.to(torch.promote_types(x.dtype, base.dtype))
    return torch.addcmul(base, x, factors, value=scale, out=None if factors is keep else factors)
