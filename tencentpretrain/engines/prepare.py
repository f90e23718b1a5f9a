"""What an engine is asked for, and how the model's modules then run: recomputed, compiled, on which fast paths."""

import logging
from dataclasses import dataclass

import torch

from tencentpretrain.config import OptimConfig, RunConfig
from tencentpretrain.config.deepspeed import DeepSpeedFile
from tencentpretrain.config.parallel import MeshShape, ParallelConfig
from tencentpretrain.config.tasks import AdversaryConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.tuning import Tunable, Tuning
from tencentpretrain.model import Model
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.hardware import Hardware
from tencentpretrain.runtime.versions import check_release

logger = logging.getLogger(__name__)

# None of them has been measured on a GPU, so there they are opt-in.
_DEFAULT_PATHS = {"cpu": {"bf16_residuals", "shared_prefixes"}}


@dataclass(frozen=True)
class EnginePlan:
    """Everything that an engine needs to know before there is a model."""

    hardware: Hardware
    tuning: Tuning
    run: RunConfig
    optim: OptimConfig
    parallel: ParallelConfig
    adversary: AdversaryConfig
    deepspeed_file: DeepSpeedFile | None

    @property
    def shape(self) -> MeshShape:
        """How the run's ranks are laid out. A dry run starts none, and goes by --world_size."""
        return self.parallel.mesh_shape(max(distributed.size(), self.parallel.world_size))

    @property
    def gathers_weights(self) -> bool:
        """Whether FSDP runs. In a split model it also keeps plain replicas together, as shards of one."""
        return self.parallel.uses_fsdp or (self.parallel.uses_mesh and self.shape.data > 1)


def choose_tuning(run: RunConfig, parallel: ParallelConfig, hardware: Hardware) -> Tuning:
    """Check --compile and --fast_paths against the hardware."""
    paths = _fast_paths(run, hardware)
    return Tuning(
        recomputes=run.checkpoint_activations or parallel.deepspeed_checkpoint_activations,
        compiles=run.compile and _can_compile(hardware.device),
        shared_prefixes="shared_prefixes" in paths,
        bf16_residuals="bf16_residuals" in paths,
        cudnn_attention="cudnn_attention" in paths,
        fp32_accumulation="fp32_accumulation" in paths,
    )


def tune(model: Model, tuning: Tuning) -> None:
    """Hand the choices to every module that acts on them."""
    for module in model.modules():
        if isinstance(module, Tunable):
            module.tuning = tuning


class CompileClock:
    """Tells the time spent compiling, which is not training time."""

    def __init__(self, tuning: Tuning) -> None:
        self._is_running = tuning.compiles
        self._seconds = self._read()

    def announce(self) -> None:
        """Say why the first step will be slow."""
        if self._is_running:
            logger.info(
                "Compiling during the first step, which may take minutes; torch caches the result for later runs"
            )

    def lap(self) -> float:
        """Return the seconds since the last call, on the rank for which the others had to wait."""
        if not self._is_running:
            return 0.0
        before, self._seconds = self._seconds, self._read()
        seconds = distributed.largest(self._seconds - before)
        if seconds:
            logger.info("Compiled in %.1f s, which the training rate leaves out", seconds)
        return seconds

    def _read(self) -> float:
        return torch._dynamo.utils.calculate_time_spent()["total_wall_time"] if self._is_running else 0.0


def _fast_paths(run: RunConfig, hardware: Hardware) -> set[str]:
    asked, precision = set(run.fast_paths), hardware.precision_name
    if "none" in asked and len(asked) > 1:
        raise InputError(f"fast_paths {' '.join(run.fast_paths)}: none must stand alone")
    idle = {"shared_prefixes": "compiled layers compute every row"} if run.compile else {}
    if precision != "bf16":
        idle["bf16_residuals"] = f"the precision is {precision}"
    if hardware.device.type != "cuda" or precision == "fp32":
        idle |= dict.fromkeys(("cudnn_attention", "fp32_accumulation"), "it serves a GPU in 16 bits")
    for name in sorted(asked & idle.keys()):
        logger.info("--fast_paths %s is needless: %s", name, idle[name])
    if "auto" in asked:
        asked |= _DEFAULT_PATHS.get(hardware.device.type, set())
    paths = asked - idle.keys()
    if "cudnn_attention" in paths and run.deterministic:
        raise InputError("--fast_paths cudnn_attention does not repeat bit for bit; add --no_deterministic")
    return paths


def _can_compile(device: torch.device) -> bool:
    """All ranks answer alike, since they must make the same calls."""
    check_release("--compile", "torch", torch.__version__, oldest="2.11", newest="2.13")
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import has_triton

    missing = "Triton" if device.type == "cuda" and not has_triton() else None
    try:
        get_cpp_compiler()
    except RuntimeError:
        missing = "a C++ compiler (g++, or the one that CXX names)"
    missing = next(filter(None, distributed.collect(missing)), None)
    if missing:
        logger.warning("--compile needs %s, and none was found: training eagerly", missing)
    return missing is None
