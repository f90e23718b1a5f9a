"""Settings of the original that do nothing here. Each is logged as needless or refused, with its reason."""

from tencentpretrain.config.options import Config, option

_ONE_PREDICTOR = "prediction runs in one process, without DeepSpeed"


class InactiveModelConfig(Config):
    layer_number_scale: bool = option(False, needless="it divides scores by a number and multiplies them back")


class InactiveEngineConfig(Config):
    world_size: int = option(1, needless=_ONE_PREDICTOR)
    local_rank: int | None = option(None, needless=_ONE_PREDICTOR)
    global_rank: int | None = option(None, needless=_ONE_PREDICTOR)
    deepspeed: bool = option(False, needless=_ONE_PREDICTOR)
    enable_zero3: bool = option(False, needless=_ONE_PREDICTOR)
    deepspeed_config: str = option("models/deepspeed_config.json", needless=_ONE_PREDICTOR)
    deepspeed_checkpoint_activations: bool = option(False, needless=_ONE_PREDICTOR)
    deepspeed_checkpoint_layers_num: int = option(1, needless=_ONE_PREDICTOR)
    resume_from_checkpoint: str | None = option(None, needless="the weights come from --load_model_path")
