"""What a split model cannot do, by name."""

from tencentpretrain.config import ModelConfig
from tencentpretrain.engines.prepare import EnginePlan

_TENSOR, _PIPELINE = "--tensor_model_parallel_size", "--pipeline_model_parallel_size"
_PIPELINE_TARGETS = {"lm", "mlm", "sp", "cls"}


def run_refusal(plan: EnginePlan) -> str | None:
    """Say why these flags do not go together, if they do not."""
    flag = _PIPELINE if plan.shape.pipeline > 1 else _TENSOR if plan.shape.tensor > 1 else "--fsdp"
    if plan.hardware.precision == "fp16":
        return f"{flag} does not work in fp16; use bf16, or for fp16 --deepspeed"
    if plan.adversary.use_adv:
        return f"--use_adv moves whole weights within an update, which {flag} does not allow; DDP does"
    if plan.optim.optimizer not in ("adamw", "muon", "adafactor"):
        return f"the optimizer {plan.optim.optimizer} is not known to take the split weights of {flag}"
    if plan.run.contrastive_chunk_size and plan.gathers_weights:
        return f"--contrastive_chunk_size does not work with {flag} here: ranks may differ in their chunks"
    return None


def model_refusal(plan: EnginePlan, config: ModelConfig) -> str | None:
    """Say why this model cannot be split as the flags ask, if it cannot."""
    if plan.shape.tensor > 1 and (reason := _against_tensor(config, plan.shape.tensor)):
        return f"{_TENSOR} {plan.shape.tensor} {reason}; --fsdp serves every model"
    if plan.shape.pipeline > 1 and (reason := _against_pipeline(config, plan.parallel.stages)):
        return f"{_PIPELINE} {plan.shape.pipeline} {reason}; --fsdp serves every model"
    return None


def _against_tensor(config: ModelConfig, ranks: int) -> str | None:
    if config.use_lora:
        return "does not work with --use_lora"
    transformers = [side for side in config.sides if "transformer" in (side.encoder, side.decoder)]
    if not transformers or "vq" in config.target:
        return "splits transformer layers, which this model does not have"
    for side in transformers:
        if side.disentangled_attention:
            return "does not work with disentangled_attention"
        if side.qk_norm and side.qk_norm_across_heads:
            return "does not work with qk_norm_across_heads"
        for name in ("heads_num", "local_kv_heads_num", "feedforward_size"):
            if (size := getattr(side, name)) and size % ranks:
                return f"must divide {name} {size}"
    return None


def _against_pipeline(config: ModelConfig, stages: int) -> str | None:
    if config.encoder != "transformer" or config.decoder:
        return "needs a single stack of transformer layers, with no decoder or second tower"
    if others := set(config.target) - _PIPELINE_TARGETS:
        return f"does not work with the target {min(others)}"
    for name in ("parameter_sharing", "has_residual_attention", "disentangled_attention", "input_conv_size"):
        if getattr(config, name):
            return f"does not work with {name}"
    if config.require("layers_num") < stages:
        return f"makes {stages} stages, which is more than layers_num {config.layers_num}"
    return None
