"""Optimizers and rate schedules, as the original computes them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tencentpretrain.config import OptimConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.optim.adafactor import Adafactor
from tencentpretrain.optim.adamw import AdamW
from tencentpretrain.optim.muon import Muon
from tencentpretrain.optim.schedules import Schedule, str2scheduler
from tencentpretrain.registry import Registry

__all__ = ["Schedule", "build_optimizer", "set_rate", "str2optimizer", "str2scheduler"]

str2optimizer: Registry[Callable[[list[dict[str, Any]], float], Optimizer]] = Registry(
    "optimizer", {"adamw": AdamW, "adafactor": Adafactor, "muon": Muon}
)

logger = logging.getLogger(__name__)

_NEVER_DECAYED = ("bias", "gamma", "beta")
_NOT_DECAYED_IN_PRETRAINING = ("layer_norm.weight", "layer_norm_1.weight", "layer_norm_2.weight")


def build_optimizer(model: nn.Module, config: OptimConfig, pretraining: bool = True) -> Optimizer:
    """Build the configured optimizer over the trained parameters, grouped by their decay and rate."""
    exempt = _NEVER_DECAYED + (_NOT_DECAYED_IN_PRETRAINING if pretraining else ())
    grouped: dict[tuple[float, float, bool], list[nn.Parameter]] = defaultdict(list)
    matrices = _hidden_matrices(model) if config.optimizer == "muon" else set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_exempt = is_adapter_key(name) or any(part in name for part in exempt)
            is_hidden = parameter in matrices
            scale = config.head_lr_mult if name.startswith("target.") else 1.0
            if is_hidden:
                scale = config.muon_lr_mult
            grouped[0.0 if is_exempt else config.weight_decay, scale, is_hidden].append(parameter)
    if config.head_lr_mult not in (1.0, *(scale for _, scale, is_hidden in grouped if not is_hidden)):
        logger.info("--head_lr_mult is needless: no head trains weights of its own")
    shared: dict[str, Any] = {}  # A plugin's optimizer keeps its own defaults.
    if config.optimizer in ("adamw", "muon"):
        shared = {
            "betas": (config.adam_beta1, config.adam_beta2),
            "eps": config.adam_eps,
            "momentum": config.muon_momentum,
            "corrected": config.adam_bias_correction or config.optimizer == "muon",
        }
    if config.optimizer == "muon" and not matrices:
        raise InputError(
            "muon trains the linear layers of an encoder or decoder, and this run trains none; pass --optimizer adamw"
        )
    groups = [
        {"params": own, "weight_decay": decay, "lr_scale": scale, "hidden_matrices": is_hidden, **shared}
        for (decay, scale, is_hidden), own in grouped.items()
    ]
    return str2optimizer[config.optimizer](groups, config.learning_rate)


def set_rate(optimizer: Optimizer, rate: float, step: int) -> None:
    """Set each group's rate for the update number `step`, counting from 1."""
    for group in optimizer.param_groups:
        group.update(lr=rate * group.get("lr_scale", 1.0), step=step)


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    stacks = (part for name, part in model.named_children() if name in ("encoder", "decoder"))
    layers = (module for stack in stacks for module in stack.modules() if isinstance(module, nn.Linear))
    return {layer.weight for layer in layers if layer.weight.requires_grad}
