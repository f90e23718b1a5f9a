"""Settings that choose devices, processes and the engine."""

from tencentpretrain.config.options import Config, option
from tencentpretrain.errors import InputError

_NO_MODEL_PARALLELISM = "to train a model that is too large for one device, use --deepspeed --enable_zero3"
_FROM_LAUNCHER = "the launcher's environment gives the ranks"
_DEEPSPEED = {"deepspeed": True, "enable_zero3": True}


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
    tensor_model_parallel_size: int = option(1, refused=_NO_MODEL_PARALLELISM)
    pipeline_model_parallel_size: int = option(1, refused=_NO_MODEL_PARALLELISM)
    virtual_pipeline_model_parallel_size: int | None = option(None, refused=_NO_MODEL_PARALLELISM)
    distribute_checkpointed_activations: bool = option(False, refused=_NO_MODEL_PARALLELISM)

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
