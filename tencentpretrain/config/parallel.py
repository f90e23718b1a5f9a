"""Settings that choose devices, processes and the engine."""

import math
from typing import NamedTuple

from tencentpretrain.config.options import Config, option
from tencentpretrain.errors import InputError

_FROM_LAUNCHER = "the launcher's environment gives the ranks"
_DEEPSPEED = {"deepspeed": True, "enable_zero3": True}
_SIZE = {"minimum": 1, "maximum": 100_000}


class MeshShape(NamedTuple):
    """How many ranks lie along each axis of a run."""

    pipeline: int
    replicate: int
    shard: int
    tensor: int

    @property
    def data(self) -> int:
        """How many ranks see different batches."""
        return self.replicate * self.shard

    @property
    def ranks(self) -> int:
        """How many there are in all."""
        return math.prod(self)

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self._asdict().items())


class ParallelConfig(Config):
    """Devices and processes (torchrun and deepspeed set the first three)"""

    world_size: int = option(1, "processes on all machines together", minimum=1, maximum=100_000)
    gpu_ranks: tuple[int, ...] = option(
        (), "ranks to start here, one per GPU; with one process, its GPU", minimum=0, maximum=100_000
    )
    master_ip: str = option("tcp://localhost:12345", "where rank 0 awaits the other machines")
    backend: str = option("nccl", "how GPUs talk; CPUs always use gloo", choices=("nccl", "gloo"))
    deepspeed: bool = option(False, "train with DeepSpeed")
    deepspeed_config: str = option("models/deepspeed_config.json", "its JSON config", when=_DEEPSPEED)
    enable_zero3: bool = option(False, "train with DeepSpeed, and shard the weights too")
    deepspeed_checkpoint_activations: bool = option(False, "as --checkpoint_activations")
    deepspeed_checkpoint_layers_num: int = option(1, needless="each layer is recomputed on its own")
    local_rank: int | None = option(None, needless=_FROM_LAUNCHER)
    global_rank: int | None = option(None, needless=_FROM_LAUNCHER)
    fsdp: bool = option(False, "shard weights, gradients and optimizer state over the processes")
    fsdp_shard_size: int | None = option(None, "as --fsdp, within groups of so many processes", **_SIZE)
    tensor_model_parallel_size: int = option(1, "split each layer over so many processes", **_SIZE)
    pipeline_model_parallel_size: int = option(1, "deal the layers out to so many processes", **_SIZE)
    virtual_pipeline_model_parallel_size: int | None = option(
        None, "interleave so many runs of layers in each of those", **_SIZE
    )
    distribute_checkpointed_activations: bool = option(
        False, refused="each rank keeps its layers' inputs whole; --checkpoint_activations keeps nothing else"
    )

    @property
    def uses_fsdp(self) -> bool:
        """Whether either flag asks for FSDP."""
        return self.fsdp or self.fsdp_shard_size is not None

    @property
    def uses_mesh(self) -> bool:
        """Whether a flag asks to split the model with torch's own engines."""
        return self.uses_fsdp or self.tensor_model_parallel_size > 1 or self.pipeline_model_parallel_size > 1

    @property
    def stages(self) -> int:
        """Into how many runs of layers a pipeline cuts the model."""
        return self.pipeline_model_parallel_size * (self.virtual_pipeline_model_parallel_size or 1)

    def mesh_shape(self, ranks: int) -> MeshShape:
        """Lay so many ranks out as the flags ask, or say why that cannot be done."""
        pipeline, tensor = self.pipeline_model_parallel_size, self.tensor_model_parallel_size
        if self.stages > 1 and pipeline == 1:
            raise InputError("--virtual_pipeline_model_parallel_size needs --pipeline_model_parallel_size 2 or more")
        if self.uses_mesh and self.uses_deepspeed:
            raise InputError(
                "--deepspeed does not work with --fsdp, --tensor_model_parallel_size or "
                "--pipeline_model_parallel_size; leave it out, since --fsdp shards as ZeRO stage 3 does"
            )
        factors = ("pipeline_model_parallel_size", "fsdp_shard_size", "tensor_model_parallel_size")
        sizes = {name: getattr(self, name) for name in factors if (getattr(self, name) or 1) > 1}
        if ranks % math.prod(sizes.values()):
            product = " x ".join(f"--{name} {size}" for name, size in sizes.items())
            raise InputError(f"--world_size {ranks} must be a multiple of {product}")
        data = ranks // (pipeline * tensor)
        shard = self.fsdp_shard_size or (data if self.fsdp else 1)
        return MeshShape(pipeline, data // shard, shard, tensor)

    @property
    def uses_deepspeed(self) -> bool:
        """Whether either flag asks for DeepSpeed."""
        return self.deepspeed or self.enable_zero3

    def local_ranks(self) -> tuple[int, ...]:
        """Return the ranks that this machine starts, when no launcher has."""
        ranks = self.gpu_ranks or tuple(range(self.world_size))
        if self.world_size == 1 and len(ranks) == 1:
            return (0,)
        if len(set(ranks)) < len(ranks) or max(ranks) >= self.world_size:
            listed = " ".join(map(str, ranks))
            raise InputError(f"--gpu_ranks {listed} must be distinct ranks below --world_size {self.world_size}")
        return ranks
