"""The engine made of plain torch: one device, or DistributedDataParallel."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tencentpretrain.config import OptimConfig
from tencentpretrain.engines.base import Engine
from tencentpretrain.model import Model
from tencentpretrain.optim import build_optimizer
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.hardware import Hardware


class _WithSpare(nn.Module):
    """Adds a parameter that is never used. DDP warns, past Python's filters, if it looks for those and finds none."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.spare = model, nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.model(*arguments, **options)


class NativeEngine(Engine):
    def __init__(self, model: Model, hardware: Hardware, config: OptimConfig, pretraining: bool) -> None:
        super().__init__(model.to(hardware.device), hardware)
        self.max_grad_norm = config.max_grad_norm
        self.optimizer = build_optimizer(model, config, pretraining)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.module = model
        if distributed.size() > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first step. That
            # would change the order of a sum over three or more ranks, and so the bits of a resumed run.
            self.module = DistributedDataParallel(
                _WithSpare(model), find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state
        named = {name: state[parameter] for name, parameter in self.model.named_parameters() if parameter in state}
        return {"optimizer": named, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        for name, state in saved["optimizer"].items():
            self.optimizer.state[self.model.get_parameter(name)] = {
                key: value.to(self.hardware.device, copy=True) if isinstance(value, Tensor) else value
                for key, value in state.items()
            }
        if saved.get("scaler"):
            self.scaler.load_state_dict(saved["scaler"])

    def _autocast(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        return self.hardware.autocast(training)

    def _accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self.module, DistributedDataParallel) and not is_last:
            return self.module.no_sync()
        return contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def _step(self) -> Tensor | bool:
        self.scaler.unscale_(self.optimizer)
        parameters = list(self.model.parameters())
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        # Under fp16 an overflow is routine: the scaler skips the step and lowers its scale.
        is_routine = self.scaler.is_enabled() and self.scaler.get_scale() > 1
        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return is_routine or norm.isfinite()
