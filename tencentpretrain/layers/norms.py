"""Normalisation over the last axis."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.registry import Registry

DEFAULT_EPS = 1e-6


class StandardNorm(nn.Module):
    """Computes torch's LayerNorm, under the original's names for the parameters."""

    def __init__(self, size: int, eps: float = DEFAULT_EPS, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.gamma = nn.Parameter(torch.ones(size))
        self.beta = nn.Parameter(torch.zeros(size)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Centre and scale each row, keeping the type of `x`."""
        return layer_norm(x, self.gamma, self.beta, self.eps)


class LayerNorm(StandardNorm):
    """Computes the original's `normal` norm: gamma * (x - mean) / (unbiased deviation + eps) + beta."""

    beta: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        if self.eps <= DEFAULT_EPS:
            # The unbiased deviation is a constant factor away from the fused kernel's. Moving so small an eps
            # under the root changes the result by the fraction eps / deviation.
            return layer_norm(x, self.gamma * math.sqrt((size - 1) / size), self.beta, self.eps**2)
        centred = x.float() - x.float().mean(-1, keepdim=True)
        deviation = torch.linalg.vector_norm(centred, dim=-1, keepdim=True) / math.sqrt(size - 1)
        return torch.addcmul(self.beta, centred / (deviation + self.eps), self.gamma).to(x.dtype)


class RMSNorm(nn.Module):
    """Divides by the root mean square, with no centring and no bias."""

    def __init__(self, size: int, eps: float = DEFAULT_EPS) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        """Scale each row, keeping the type of `x`."""
        return rms_norm(x, self.weight, self.eps)


class Gain(nn.Module):
    """Scales each channel, and normalises nothing: LayerScale (Touvron et al. 2021)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        """Keep the type of `x`."""
        return x * self.gamma.to(x.dtype)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
    """Apply torch's layer norm, with the result in the type of `x`. The kernels compute in fp32 whatever that is."""
    if x.dtype == gamma.dtype and x.dtype.itemsize > 2:
        return F.layer_norm(x, gamma.shape, gamma, beta, eps)
    if x.is_cpu and not torch.compiler.is_compiling():
        return _NarrowLayerNorm.apply(x, gamma.float(), None if beta is None else beta.float(), eps)
    with _keeping_the_type(x):
        return F.layer_norm(x, gamma.shape, gamma.to(x.dtype), None if beta is None else beta.to(x.dtype), eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Apply torch's RMS norm, with the result in the type of `x`."""
    with _keeping_the_type(x):
        return F.rms_norm(x, x.shape[-1:], None if weight is None else weight.to(x.dtype), eps)


def _keeping_the_type(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """On a GPU, autocast would copy a norm's input to fp32."""
    return torch.autocast("cuda", enabled=False) if x.is_cuda else contextlib.nullcontext()


class _NarrowLayerNorm(torch.autograd.Function):
    """A CPU's kernel adds up the gradients of gamma and beta in 16 bits. Over 4,096 rows they are then 25% off."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
        result, mean, inverse_deviation = torch.native_layer_norm(x, gamma.shape, gamma, beta, eps)
        ctx.save_for_backward(x, gamma, mean, inverse_deviation)
        ctx.eps = eps
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        x, gamma, mean, inverse_deviation = ctx.saved_tensors
        grad_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, gamma.shape, mean, inverse_deviation, gamma, None, [True, False, False]
        )
        if not any(ctx.needs_input_grad[1:]):
            return grad_x, None, None, None
        # Batch norm's kernel makes the same two sums over the rows, in one pass and in fp32.
        normalized = F.layer_norm(x, gamma.shape, eps=ctx.eps).flatten(0, -2)
        means, deviations = torch.zeros_like(gamma), torch.ones_like(gamma)
        _, grad_gamma, grad_beta = torch.ops.aten.native_batch_norm_backward(
            grad.flatten(0, -2), normalized, gamma, None, None, means, deviations, True, 0, [False, True, True]
        )
        return grad_x, grad_gamma, grad_beta if ctx.needs_input_grad[2] else None, None


str2norm: Registry[Callable[[int, float], nn.Module]] = Registry(
    "layernorm",
    {
        "normal": LayerNorm,
        "standard": StandardNorm,
        "standard_no_bias": functools.partial(StandardNorm, bias=False),
        "t5": RMSNorm,
        "rms": RMSNorm,
    },
)


def build_norm(config: ModelConfig) -> nn.Module:
    """Build the norm of a transformer layer, of the kind and epsilon that the config names."""
    return str2norm[config.layernorm](config.require("hidden_size"), config.layernorm_eps)


def build_outer_norm(config: ModelConfig, size: int) -> nn.Module:
    """Build an embedding's or a head's norm. For all but the standard kinds that is `normal`, as in the original."""
    is_standard = config.layernorm.startswith("standard")
    return str2norm[config.layernorm](size, config.layernorm_eps) if is_standard else LayerNorm(size)


def has_head_bias(config: ModelConfig) -> bool:
    """Tell whether a head's hidden layer has a bias: it goes without where the norm after it does."""
    return config.layernorm != "standard_no_bias"
