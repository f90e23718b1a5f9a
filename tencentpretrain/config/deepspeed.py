"""Read and check a DeepSpeed JSON config.

DeepSpeed passes over keys that it does not know, and some that it knows would take the update away from our loop. So
only the keys listed here reach it.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.config.bundled import MODELS_FOLDER
from tencentpretrain.config.run import OptimConfig, RunConfig
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.json_text import read_object

logger = logging.getLogger(__name__)

# The file decides these unless a flag does.
_SETTINGS = {"gradient_accumulation_steps": "accumulation_steps", "gradient_clipping": "max_grad_norm"}
# As in the original, the flags decide these even by their defaults: its stock files hold placeholders.
_OVERRULED = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "optimizer.type": "optimizer",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.type": "scheduler",
}
_PRECISIONS = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
_PASSED_ON = (
    *("zero_optimization", "fp16", "bf16", "data_types", "communication_data_type", "prescale_gradients"),
    *("gradient_predivide_factor", "wall_clock_breakdown", "memory_breakdown"),
)
_NEVER_READ = ("zero_force_ds_cpu_optimization", "gradient_accumulation_dtype", "fp32_allreduce")
_NEEDLESS = {
    "train_batch_size": "it follows from --batch_size, --accumulation_steps and the number of processes",
    "optimizer": "the optimizer is the one that the flags describe",
    "scheduler": "the schedule is the one that the flags describe",
    "steps_per_print": "--report_steps sets that",
    "flops_profiler": "it cannot follow a model without padding",
    "activation_checkpointing": "--checkpoint_activations does that, without partitioning",
    **dict.fromkeys(("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"), "the engine sets that itself"),
    **dict.fromkeys(_NEVER_READ, "DeepSpeed never reads it"),
}
_OFFLOAD_KEYS = ("device", "pin_memory")
_INNER_KEYS = {
    "zero_optimization": (
        *("stage", "offload_optimizer", "offload_param", "overlap_comm", "contiguous_gradients", "reduce_scatter"),
        *("reduce_bucket_size", "allgather_partitions", "allgather_bucket_size", "sub_group_size"),
        *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
        *("stage3_max_live_parameters", "stage3_max_reuse_distance", "zero_hpz_partition_size"),
    ),
    "zero_optimization.offload_optimizer": _OFFLOAD_KEYS,
    "zero_optimization.offload_param": _OFFLOAD_KEYS,
    "data_types": ("grad_accum_dtype",),
    "fp16": (
        *("enabled", "loss_scale", "loss_scale_window", "initial_scale_power", "min_loss_scale"),
        *("hysteresis", "consecutive_hysteresis"),
    ),
    "bf16": ("enabled",),
    "bfloat16": ("enabled",),
}
_DROPPED = {
    # With it, DeepSpeed hands back other parameters' values when asked for one.
    "zero_optimization.round_robin_gradients": "it only affects speed, and would scramble the saved weights",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": "whole weights are always saved",
    "fp16.auto_cast": "the inputs are ids",
}
_OFFLOAD_STAGES = {"offload_optimizer": 1, "offload_param": 3}


class Claim(NamedTuple):
    """The value that a key of the file has for one of our settings."""

    key: str
    setting: str
    value: Any
    beats_default: bool


class DeepSpeedFile:
    """A checked file. `claims` lists what it says about our settings."""

    def __init__(self, name: str, enable_zero3: bool) -> None:
        self.name, self._values = name, _without_auto(read_object(_find(name)))
        known = [*_SETTINGS, *_OVERRULED, *_PRECISIONS, *_PASSED_ON, *_NEEDLESS]
        for key in self._values:
            if key not in known:
                raise InputError(f"{name}: the key {key!r} is unknown or not supported{suggest(key, known)}")
        self._check_inner_keys()
        self.claims = list(self._claims())
        self.zero = self._settle_zero(enable_zero3)
        self.stage: int = self.zero["stage"]
        for reason in dict.fromkeys(_NEEDLESS[key] for key in self._values if key in _NEEDLESS):
            keys = [key for key in self._values if _NEEDLESS.get(key) == reason]
            logger.info("%s: %s is needless: %s", self.name, ", ".join(keys), reason)

    def resolved(self, precision: str, run: RunConfig, optim: OptimConfig) -> dict[str, Any]:
        """Return the config that DeepSpeed gets."""
        widens = precision != "fp32" and self._lookup("data_types.grad_accum_dtype") == "fp32"
        if widens and self.stage < 2 and "offload_optimizer" not in self.zero:
            raise InputError(f"{self.name}: data_types.grad_accum_dtype fp32 needs stage 2 or 3, or offload_optimizer")
        passed = {key: self._values[key] for key in _PASSED_ON if key in self._values}
        return passed | {
            **{name: passed.get(name, {}) | {"enabled": name == precision} for name in ("fp16", "bf16")},
            "zero_optimization": self.zero,
            "train_micro_batch_size_per_gpu": run.batch_size,
            "gradient_accumulation_steps": run.accumulation_steps,
            "gradient_clipping": optim.max_grad_norm,  # Left out, it would be 1.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _check_inner_keys(self) -> None:
        for outer, known in _INNER_KEYS.items():
            if (section := self._lookup(outer)) is None:
                continue
            if not isinstance(section, dict):
                raise InputError(f"{self.name}: {outer} must be an object")
            if section.get("device") == "nvme":
                raise InputError(f"{self.name}: {outer}.device nvme is not supported; use cpu")
            if not isinstance(section.get("enabled", False), bool):
                raise InputError(f"{self.name}: {outer}.enabled must be true or false")
            for key in [key for key in section if key not in known]:
                if (dotted := f"{outer}.{key}") not in _DROPPED:
                    raise InputError(f"{self.name}: the key {dotted} is unknown or not supported{suggest(key, known)}")
                logger.info("%s: %s is needless: %s", self.name, dotted, _DROPPED[dotted])
                del section[key]

    def _claims(self) -> Iterator[Claim]:
        for key, setting in (_SETTINGS | _OVERRULED).items():
            if (value := self._lookup(key)) is not None:
                yield Claim(key, setting, value, beats_default=key in _SETTINGS)
        enabled = [key for key in _PRECISIONS if self._lookup(f"{key}.enabled")]
        if len(enabled) > 1:
            raise InputError(f"{self.name}: enables both {' and '.join(enabled)}")
        if enabled:
            yield Claim(f"{enabled[0]}.enabled", "precision", _PRECISIONS[enabled[0]], beats_default=True)
        elif disabled := [key for key in _PRECISIONS if self._lookup(f"{key}.enabled") is False]:
            yield Claim(f"disabling {disabled[0]}", "precision", "fp32", beats_default=True)

    def _settle_zero(self, enable_zero3: bool) -> dict[str, Any]:
        zero = {"stage": 0} | self._values.get("zero_optimization", {})
        if zero["stage"] not in (0, 1, 2, 3):
            raise InputError(f"{self.name}: zero_optimization.stage must be 0, 1, 2 or 3, not {zero['stage']!r}")
        if enable_zero3 and zero["stage"] != 3:
            logger.info("--enable_zero3 wins over zero_optimization.stage %s in %s", zero["stage"], self.name)
            zero["stage"] = 3
        for key, least_stage in _OFFLOAD_STAGES.items():
            if zero["stage"] < least_stage and zero.pop(key, None):
                logger.info("%s: zero_optimization.%s is needless below stage %d", self.name, key, least_stage)
        return zero

    def _lookup(self, dotted: str) -> Any:
        value: Any = self._values
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _find(name: str) -> Path:
    bundled = MODELS_FOLDER / name.removeprefix("models/")
    return bundled if not Path(name).exists() and bundled.is_file() else Path(name)


def _without_auto(values: dict[str, Any]) -> dict[str, Any]:
    """Files written for transformers' Trainer say "auto" where the flags should decide."""
    kept = {key: value for key, value in values.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}
