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

__all__ = ["Schedule", "build_optimizer", "set_rate", "str2optimizer", "str2scheduler"]

str2optimizer: Registry[Callable[[list[dict[str, Any]], float], Optimizer]] = Registry(
    "optimizer", {"adamw": AdamW, "adafactor": Adafactor}
)

_NEVER_DECAYED = ("bias", "gamma", "beta")
_NOT_DECAYED_IN_PRETRAINING = ("layer_norm.weight", "layer_norm_1.weight", "layer_norm_2.weight")


def build_optimizer(model: nn.Module, config: OptimConfig, pretraining: bool = True) -> Optimizer:
    exempt = _NEVER_DECAYED + (_NOT_DECAYED_IN_PRETRAINING if pretraining else ())
    grouped: dict[tuple[float, float], list[nn.Parameter]] = {(config.weight_decay, 1.0): [], (0.0, 1.0): []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = is_adapter_key(name) or any(part in name for part in exempt)
            scale = config.head_lr_mult if name.startswith("target.") else 1.0
            grouped.setdefault((0.0 if is_exempt else config.weight_decay, scale), []).append(parameter)
    groups = [
        {"params": own, "weight_decay": decay, "lr_scale": scale} for (decay, scale), own in grouped.items() if own
    ]
    return str2optimizer[config.optimizer](groups, config.learning_rate)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1.0)
