"""Optimizers and rate schedules, as the original computes them."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tencentpretrain.config import OptimConfig
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.optim.adafactor import Adafactor
from tencentpretrain.optim.adamw import AdamW
from tencentpretrain.optim.schedules import Schedule, str2scheduler
from tencentpretrain.registry import Registry

__all__ = ["Schedule", "build_optimizer", "str2optimizer", "str2scheduler"]

str2optimizer: Registry[Callable[[list[dict[str, Any]], float], Optimizer]] = Registry(
    "optimizer", {"adamw": AdamW, "adafactor": Adafactor}
)

_NEVER_DECAYED = ("bias", "gamma", "beta")
_NOT_DECAYED_IN_PRETRAINING = ("layer_norm.weight", "layer_norm_1.weight", "layer_norm_2.weight")


def build_optimizer(model: nn.Module, config: OptimConfig, pretraining: bool = True) -> Optimizer:
    exempt = _NEVER_DECAYED + (_NOT_DECAYED_IN_PRETRAINING if pretraining else ())
    decayed: list[nn.Parameter] = []
    undecayed: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = is_adapter_key(name) or any(part in name for part in exempt)
            (undecayed if is_exempt else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": config.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    return str2optimizer[config.optimizer]([group for group in groups if group["params"]], config.learning_rate)
