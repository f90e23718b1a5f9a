"""The engine made of plain torch: one device, or DistributedDataParallel."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tencentpretrain.checkpoint.state import State
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.base import Engine, is_own_turn
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.model import Model
from tencentpretrain.runtime import distributed


class _WithSpare(nn.Module):
    """Adds a parameter that is never used. DDP warns, past Python's filters, if it looks for those and finds none."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.spare = model, nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.model(*arguments, **options)


class NativeEngine(Engine):
    """Keeps a whole model in every process."""

    def __init__(self, plan: EnginePlan, build_model: Callable[[], Model], pretraining: bool) -> None:
        super().__init__(plan, build_model, pretraining)
        self.max_grad_norm = plan.optim.max_grad_norm
        self.scaler = torch.amp.GradScaler(plan.hardware.device.type, enabled=plan.hardware.precision == "fp16")
        self.module = self.model
        if distributed.size() > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first step. That
            # would change the order of a sum over three or more ranks, and so the bits of a resumed run.
            self.module = DistributedDataParallel(
                _WithSpare(self.model), find_unused_parameters=True, gradient_as_bucket_view=True
            )

    @classmethod
    def is_wanted(cls, config: ParallelConfig) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scaler": self.scaler.state_dict()}

    def _own_optimizer_state(self) -> dict[str, dict[str, Any]]:
        state, numbered = self.optimizer.state, enumerate(self.model.named_parameters())
        return {name: state[one] for number, (name, one) in numbered if one in state and is_own_turn(number)}

    def _resume_optimizer(self, state: State) -> None:
        allocate = functools.partial(torch.empty_like, device=self.hardware.device)
        for name in state.engine["optimizer"]:
            self.optimizer.state[self.model.get_parameter(name)] = state.optimizer_state(name, allocate)
        if state.engine.get("scaler"):
            self.scaler.load_state_dict(state.engine["scaler"])

    def _place(self, plan: EnginePlan, build_model: Callable[[], Model]) -> Model:
        plan.hardware.set_up_for_training(plan.run.deterministic, keep_freed=True)
        return build_model().to(plan.hardware.device)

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
        scale = self.scaler.get_scale()
        if self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scaler.get_scale() < scale:
            self.skipped_steps += 1
        self.optimizer.zero_grad()
        return scale > 1 or norm.isfinite()
