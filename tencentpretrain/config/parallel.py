"""Settings that choose devices and processes."""

from dataclasses import dataclass

from tencentpretrain.config.options import Config, option

_ONE_PROCESS = "this release trains in one process; --accumulation_steps gives the same global batch"


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Config):
    """Devices"""

    gpu_ranks: tuple[int, ...] = option((), "GPU to train on; without it, the CPU", minimum=0)
    world_size: int = option(1, refused=_ONE_PROCESS)
    master_ip: str = option("tcp://localhost:12345", needless="there is one process")
    backend: str = option("nccl", choices=("nccl", "gloo"), needless="there is one process")
    local_rank: int | None = option(None, needless="there is one process")
    global_rank: int | None = option(None, needless="there is one process")
    deepspeed: bool = option(False, refused=_ONE_PROCESS)
    enable_zero3: bool = option(False, refused=_ONE_PROCESS)
    deepspeed_config: str = option("models/deepspeed_config.json", needless="DeepSpeed is not in use")
    deepspeed_checkpoint_activations: bool = option(False, refused="use --checkpoint_activations")
    deepspeed_checkpoint_layers_num: int = option(1, needless="DeepSpeed is not in use")
    tensor_model_parallel_size: int = option(1, refused=_ONE_PROCESS)
    pipeline_model_parallel_size: int = option(1, refused=_ONE_PROCESS)
    virtual_pipeline_model_parallel_size: int | None = option(None, refused=_ONE_PROCESS)
    distribute_checkpointed_activations: bool = option(False, refused=_ONE_PROCESS)
