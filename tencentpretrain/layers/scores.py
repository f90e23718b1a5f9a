"""Attention's scores for the plain products. Shapes: b lines, n heads, Q queries, K keys, d head width."""

from typing import Any

import torch
from torch import Tensor


def attention_scores(query: Tensor, key: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Return `scale * query @ key.mT + bias` as [b, n, Q, K], in the type of `query`."""
    bias = None if bias is None else bias.to(query.dtype)
    if not torch.compiler.is_compiling():
        return _Scores.apply(query, key, bias, scale)
    scores = (query * scale) @ key.contiguous().mT
    return scores if bias is None else scores + bias


class _Scores(torch.autograd.Function):
    """The products take the scale and the bias along, which autograd would apply in passes of their own."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        shape = (*query.shape[:3], key.shape[2])
        query, key = query.flatten(0, 1), key.flatten(0, 1)
        ctx.save_for_backward(query, key)
        ctx.scale, ctx.bias_shape = scale, None if bias is None else bias.shape
        if bias is None:
            return _scaled_product(query, key.mT, scale).view(shape)
        return torch.baddbmm(bias.expand(shape).flatten(0, 1), query, key.mT, alpha=scale).view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (query, key), flat = ctx.saved_tensors, grad.flatten(0, 1)
        grad_query = _scaled_product(flat, key, ctx.scale).unflatten(0, grad.shape[:2])
        grad_key = _scaled_product(flat.mT, query, ctx.scale).unflatten(0, grad.shape[:2])
        return grad_query, grad_key, grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)
