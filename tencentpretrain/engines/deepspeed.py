"""The DeepSpeed engine: ZeRO stages 0 to 3 around our own optimizer, so that nothing has to be compiled."""

import contextlib
import functools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.checkpoint.keys import distinct_tensors, stored_name
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config.deepspeed import DeepSpeedFile
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.base import Engine, is_own_turn
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.model import Model
from tencentpretrain.optim.adamw import MOMENTS
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.shards import whole
from tencentpretrain.runtime.versions import check_release

_LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Setup:
    """The library, started and quietened, with the config that it has checked."""

    def __init__(self, plan: EnginePlan) -> None:
        file, hardware = _file_of(plan), plan.hardware
        os.environ.setdefault("DS_ACCELERATOR", hardware.device.type)
        self.library: Any = import_extra("deepspeed", "deepspeed", "--deepspeed")
        check_release("--deepspeed", "deepspeed", self.library.__version__, oldest="0.20", newest="0.20")
        # Its warnings are about choices that are ours and not the user's, such as an optimizer it does not know.
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)", FutureWarning)
        # This optional kernel takes minutes to compile, and a killed compilation hangs every later run.
        self.library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.library.init_distributed(dist_init_required=False, auto_mpi_discovery=False, verbose=False)
        self.config = file.resolved(hardware.precision_name, plan.run, plan.optim)
        if hardware.precision == "fp16" and not self.library.get_accelerator().is_fp16_supported():
            raise InputError(
                f"{file.name}: this {hardware.device.type} cannot serve fp16.enabled; pass --precision fp32 or bf16"
            )
        self._name = file.name
        with self.blaming_the_file():
            self.library.DeepSpeedConfig(self.config)

    @contextlib.contextmanager
    def blaming_the_file(self) -> Iterator[None]:
        """DeepSpeed checks its config with assertions, some of them only as it starts."""
        try:
            yield
        except (ValueError, AssertionError, TypeError, NotImplementedError) as error:
            raise InputError(f"{self._name}: {' '.join(str(error).partition('[type=')[0].split())}") from error

    def sharding(self) -> contextlib.AbstractContextManager[Any]:
        """At stage 3, each module that is built inside is sharded as soon as it exists."""
        if self.config["zero_optimization"]["stage"] < 3:
            return contextlib.nullcontext()
        is_full_width = not (self.config["fp16"]["enabled"] or self.config["bf16"]["enabled"])
        return self.library.zero.Init(config_dict_or_path=self.config, dtype=torch.float32 if is_full_width else None)


class DeepSpeedEngine(Engine):
    """In 16 bits the model's weights are that narrow, and the optimizer keeps an fp32 master of each."""

    needs_group = True
    module: Any

    def __init__(self, plan: EnginePlan, build_model: Callable[[], Model], pretraining: bool) -> None:
        self._setup = setup = _Setup(plan)
        super().__init__(plan, build_model, pretraining)
        model, self._access = self.model, setup.library.utils
        is_narrow = plan.hardware.precision_name != "fp32"
        # DeepSpeed would make its masters from the weights after it has rounded them.
        exact: dict[Tensor, Tensor] = {
            one: one.data for one in model.parameters() if is_narrow and one.dtype == torch.float32
        }
        with setup.blaming_the_file():
            self.module, self._wrapper, *_ = setup.library.initialize(
                model=model, optimizer=self.optimizer, config=setup.config, dist_init_required=False
            )
        self._stage: int = self.module.zero_optimization_stage()
        self.shards_weights = self._stage == 3
        self._trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        self._masters: dict[Tensor, Tensor] = {one: one for one in self._trained.values()}  # Used at stage 0.
        if self._stage > 0:
            self._create_moments()
        elif self._wrapper is not self.optimizer:
            self._masters = dict(zip(chain(*self._wrapper.fp16_groups), chain(*self._wrapper.fp32_groups), strict=True))
        for parameter in (one for one in self._masters if one in exact):
            self._write(parameter, None, exact[parameter])

    @classmethod
    def is_wanted(cls, config: ParallelConfig) -> bool:
        return config.uses_deepspeed

    @classmethod
    def refusal(cls, plan: EnginePlan) -> str | None:
        stage = _file_of(plan).stage
        if stage and plan.optim.optimizer != "adamw":
            return (
                f"ZeRO stage {stage} flattens the weights, which only adamw is known to bear; "
                f"with the optimizer {plan.optim.optimizer} use stage 0, or leave out --deepspeed"
            )
        if plan.adversary.use_adv:
            return "--use_adv moves weights within an update, which DeepSpeed does not allow; DDP does"
        if stage == 3 and plan.run.compile:
            return "--compile does not work with ZeRO stage 3, which gathers weights between layers"
        if stage == 3 and plan.run.contrastive_chunk_size:
            return "--contrastive_chunk_size does not work with ZeRO stage 3: ranks may differ in their chunks"
        return None

    @classmethod
    def bytes_per_parameter(cls, plan: EnginePlan, ranks: int) -> dict[str, float]:
        stage, width = _file_of(plan).stage, plan.hardware.dtype(training=True).itemsize
        moments = super().bytes_per_parameter(plan, ranks)["optimizer"]
        master = 4 if stage or width < 4 else 0
        return {
            "weights": width / (ranks if stage == 3 else 1),
            "gradients": width / (ranks if stage >= 2 else 1),
            "optimizer": (moments + master) / (ranks if stage else 1),
        }

    def weights(self) -> dict[str, Tensor]:
        values = {}
        for name, tensor in distinct_tensors(self.model).items():
            with contextlib.nullcontext() if tensor in self._masters else whole(tensor):
                value = self._read(tensor, None) if tensor in self._masters else tensor
                if distributed.is_leader():
                    values[name] = _host_copy(value)
        return values

    def state_dict(self) -> dict[str, Any]:
        scaler = {name: value for name, value in vars(self._loss_scaler).items() if name in _LOSS_SCALER_FIELDS}
        return super().state_dict() | {"deepspeed_scaler": scaler if self.module.fp16_enabled() else {}}

    def _own_optimizer_state(self) -> dict[str, dict[str, Any]]:
        named = {}
        for number, (name, parameter) in enumerate(self._trained.items()):
            if self._stage == 0:
                state = self.optimizer.state[self._masters[parameter]]
            else:
                state = {key: self._read(parameter, key) for key in MOMENTS}  # All ranks take part.
            if is_own_turn(number):
                named[name] = {key: _host_copy(one) for key, one in state.items()} if self._stage else state
        return named

    def _resume_optimizer(self, state: State) -> None:
        allocate = functools.partial(torch.empty_like, device="cpu")
        for name, parameter in self._trained.items():
            self._write(parameter, None, state.weights.read(state.names[stored_name(self.model, name)]))
            for key, value in state.optimizer_state(name, allocate).items():
                self._write(parameter, key, value)
        if self.module.fp16_enabled():
            vars(self._loss_scaler).update(state.engine.get("deepspeed_scaler", {}))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Any]:
        self.module.eval()
        with torch.no_grad():
            yield self.module

    def _place(self, plan: EnginePlan, build_model: Callable[[], Model]) -> Model:
        # Whoever asks for ZeRO is short of memory.
        plan.hardware.set_up_for_training(plan.run.deterministic, keep_freed=False)
        with self._setup.sharding():
            return build_model()

    def _autocast(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _accumulating(self, is_last: bool) -> Iterator[None]:
        self.module.set_gradient_accumulation_boundary(is_last)  # A run's last update may have fewer batches.
        yield
        if not is_last:
            self.module.step()  # Only counts the batch.

    def _backward(self, loss: Tensor) -> None:
        if self._stage == 0 and self.module.fp16_enabled():
            loss = loss * self._loss_scaler.cur_scale  # DeepSpeed divides by it, but multiplies only under ZeRO.
        self.module.backward(loss, scale_wrt_gas=False)

    def _step(self) -> bool:
        if self._wrapper is self.optimizer:  # In fp32 at stage 0, DeepSpeed does not look.
            gradients = [parameter.grad for parameter in self._masters if parameter.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                return False
        was_routine = self.module.fp16_enabled() and self._loss_scaler.cur_scale > 1
        self.module.step()
        if not self.module.was_step_applied():
            self.skipped_steps += 1
        is_finite = self.module.was_step_applied() and 0 <= (self.module.get_global_grad_norm() or 0) < math.inf
        return bool(is_finite or was_routine)

    @property
    def _loss_scaler(self) -> Any:
        return getattr(self._wrapper, "loss_scaler" if self._stage else "loss_scale_config", self._wrapper)

    def _create_moments(self) -> None:
        """DeepSpeed can read and write a parameter's share of them only once the optimizer has made them."""
        wrapper = self._wrapper
        shards = wrapper.fp32_partitioned_groups_flat if self._stage == 3 else wrapper.single_partition_of_fp32_groups
        for shard in shards:
            self.optimizer.state[shard] = {key: torch.zeros_like(shard) for key in MOMENTS}
        if self._stage < 3:
            wrapper._lazy_init_hp_params_optimizer_state()

    def _read(self, parameter: Tensor, key: str | None) -> Tensor:
        """The optimizer's state `key` of a parameter, or with None its master."""
        if self._stage == 0:
            return self._masters[parameter]
        if key is None:
            return self._access.safe_get_full_fp32_param(parameter)
        return self._access.safe_get_full_optimizer_state(parameter, key)

    def _write(self, parameter: Tensor, key: str | None, value: Any) -> None:
        access = self._access
        if self._stage == 0 and key is None:
            self._masters[parameter].data.copy_(value)
        elif self._stage == 0:
            own = value.to(parameter.device, copy=True) if isinstance(value, Tensor) else value
            self.optimizer.state[self._masters[parameter]][key] = own
        elif self._stage < 3 and key is None:
            access.safe_set_full_fp32_param(parameter, value)
        elif self._stage < 3:
            access.safe_set_full_optimizer_state(parameter, value, key)
        elif key is None:
            access.safe_set_local_fp32_param(parameter, _own_shard(value))
        else:
            access.safe_set_local_optimizer_state(parameter, _own_shard(value), key)


def _file_of(plan: EnginePlan) -> DeepSpeedFile:
    assert plan.deepspeed_file is not None
    return plan.deepspeed_file


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _own_shard(value: Tensor) -> Tensor:
    """Cut here, because DeepSpeed's setter of whole values fails on sizes that the ranks do not divide."""
    length = ceil_div(value.numel(), distributed.size())
    shard = value.flatten()[length * distributed.rank() :][:length]
    return torch.nn.functional.pad(shard, (0, length - len(shard)))
