"""Activations and the feed-forward block."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.lora import projection
from tencentpretrain.layers.tuning import product_dtype
from tencentpretrain.registry import Registry


def _gelu_fast(x: Tensor) -> Tensor:
    if not (torch.compiler.is_compiling() and x.is_cpu):
        return F.gelu(x, approximate="tanh")
    wide = x.float()  # The same function without tanh, which takes twice as long on a CPU.
    return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).to(x.dtype)


str2act: Registry[Callable[[Tensor], Tensor]] = Registry(
    "hidden_act",
    {
        "gelu": F.gelu,
        "gelu_fast": _gelu_fast,
        "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
        "relu": F.relu,
        "relu_squared": lambda x: (positive := F.relu(x)) * positive,
        "silu": F.silu,
        "tanh": torch.tanh,
        "linear": lambda x: x,
    },
)


class FeedForward(nn.Module):
    """Widens each row, activates it and narrows it again. If gated, the activation weighs a second projection."""

    def __init__(self, config: ModelConfig, is_gated: bool = False) -> None:
        super().__init__()
        outer, inner = config.require("hidden_size"), config.require("feedforward_size")
        bias = not config.remove_transformer_bias
        self.act = str2act[config.require("hidden_act")]
        self.linear_gate = projection("gate", outer, inner, bias, config) if is_gated else None
        self.linear_1 = projection("up", outer, inner, bias, config)
        self.linear_2 = projection("down", inner, outer, bias, config)

    def forward(self, x: Tensor) -> Tensor:
        """Map [T, H] to [T, H], each row by itself."""
        if self.linear_gate is None:
            return self.linear_2(self.act(self.linear_1(x)))
        x = x.to(product_dtype(x))  # Autocast would cast it for each of the two products.
        return self.linear_2(self.act(self.linear_gate(x)) * self.linear_1(x))


str2feed_forward: Registry[Callable[[ModelConfig], nn.Module]] = Registry(
    "feed_forward", {"dense": FeedForward, "gated": functools.partial(FeedForward, is_gated=True)}
)
"""A block maps [T, H] to [T, H]. Its input may end in rows of padding, so it must treat each row by itself."""
