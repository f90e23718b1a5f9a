"""Normalisation over the last axis."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.registry import Registry

DEFAULT_EPS = 1e-6


class LayerNorm(nn.Module):
    """The original's `normal` norm: gamma * (x - mean) / (unbiased deviation + eps) + beta."""

    def __init__(self, size: int, eps: float = DEFAULT_EPS) -> None:
        super().__init__()
        self.eps = eps
        self.gamma = nn.Parameter(torch.ones(size))
        self.beta = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        if self.eps <= DEFAULT_EPS:
            # The unbiased deviation is a constant factor away from the fused kernel's. Moving so small an eps
            # under the root changes the result by the fraction eps / deviation.
            return F.layer_norm(x, (size,), self.gamma * math.sqrt((size - 1) / size), self.beta, self.eps**2)
        centred = x.float() - x.float().mean(-1, keepdim=True)
        deviation = torch.linalg.vector_norm(centred, dim=-1, keepdim=True) / math.sqrt(size - 1)
        return torch.addcmul(self.beta, centred / (deviation + self.eps), self.gamma).to(x.dtype)


class StandardNorm(nn.Module):
    """torch's LayerNorm, under the same names as `normal`."""

    def __init__(self, size: int, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.gamma = nn.Parameter(torch.ones(size))
        self.beta = nn.Parameter(torch.zeros(size)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.gamma, self.beta, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float = DEFAULT_EPS) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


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
    return str2norm[config.layernorm](config.require("hidden_size"), config.layernorm_eps)


def build_outer_norm(config: ModelConfig, size: int) -> nn.Module:
    """For embeddings and heads, where the original has `normal` with the default epsilon whatever the config says."""
    is_standard = config.layernorm.startswith("standard")
    return str2norm[config.layernorm](size, config.layernorm_eps) if is_standard else LayerNorm(size)


def has_head_bias(config: ModelConfig) -> bool:
    """A head's hidden layer goes without a bias where the norm after it does."""
    return config.layernorm != "standard_no_bias"
