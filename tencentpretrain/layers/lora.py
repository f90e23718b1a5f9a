"""Low-rank adapters (Hu et al. 2021)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.linear import Linear

ADAPTER_SETTINGS = ("use_lora", "lora_r", "lora_alpha", "lora_dropout", "lora_targets")


class LoraLinear(nn.Linear):
    """Adds a low-rank product, which starts at zero, to a linear layer."""

    def __init__(self, in_features: int, out_features: int, bias: bool, config: ModelConfig) -> None:
        super().__init__(in_features, out_features, bias)
        bound = 1 / math.sqrt(in_features)
        self.lora_A = nn.Parameter(torch.empty(config.lora_r, in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(out_features, config.lora_r))
        self.scale = config.lora_alpha / config.lora_r
        self.dropout = Dropout(config.lora_dropout)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(self.dropout(x), self.lora_A) * self.scale, self.lora_B)


def projection(role: str, in_features: int, out_features: int, bias: bool, config: ModelConfig) -> nn.Linear:
    """Build a linear layer, with an adapter if the config asks for one in this role."""
    if config.use_lora and role in config.lora_targets:
        return LoraLinear(in_features, out_features, bias, config)
    return Linear(in_features, out_features, bias)


def is_adapter_key(name: str) -> bool:
    """Tell whether the parameter of this name belongs to an adapter."""
    return name.endswith((".lora_A", ".lora_B"))
