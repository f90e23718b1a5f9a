"""What `--dry_run` prints."""

import json

import torch

from tencentpretrain.layers.attention import cpu_trains_plainly
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

_SAMPLED_EXAMPLES = 256


def describe_plan(plan: PretrainPlan) -> str:
    """Spell out the settled settings, and estimate the run's size and memory."""
    with torch.device("meta"):
        model = plan.model()
    config, length, loader = plan.config, plan.length, plan.loaders["train"]
    start = int(length.done.examples)
    sample = loader.batch(plan.order.between(start, start + min(len(loader), _SAMPLED_EXAMPLES)), config.seed)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    longest_example = sum(stream.layout.longest for stream in sample.streams.values())
    longest_batch = config.batch_tokens or config.batch_size * longest_example
    each = plan.run.engine_class.bytes_per_parameter(plan.run.engine_plan, plan.ranks)
    memory = {name: size * (parameters if name == "weights" else trained) for name, size in each.items()}
    memory["activations"] = longest_batch * _bytes_per_token(plan)
    hardware = plan.run.engine_plan.hardware
    parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in memory.items())
    lines = [
        json.dumps({name: value for name, value in plan.resolved.items() if value is not None}, indent=2),
        f"parameters: {parameters:,} ({trained:,} trained)",
        f"tokens per update: about {length.tokens_per_update:,.0f} in {length.examples_per_update:.0f} examples",
        f"epochs: {length.examples_in_all / length.examples_per_epoch:.2f}",
        *(map(str, plan.shares) if loader.sources else ()),
        f"memory estimate: {sum(memory.values()) / 2**30:.2f} GiB per process on {hardware} ({parts})",
    ]
    return "\n".join(lines)


def _bytes_per_token(plan: PretrainPlan) -> int:
    """What a token leaves for the backward pass, counting every layer as a transformer's."""
    config = plan.model_config
    hidden, depth = config.hidden_size or 0, config.layers_num or 0
    per_layer = 10 * hidden + (config.feedforward_size or hidden) * (4 if config.feed_forward == "gated" else 2)
    hardware, keys = plan.run.engine_plan.hardware, plan.recipe.config.seq_length
    dtype = hardware.dtype(training=True)
    is_plain = hardware.device.type == "cpu" and cpu_trains_plainly(config.dropout, dtype, keys)
    if config.has_residual_attention or is_plain:
        per_layer += 2 * (config.heads_num or 0) * keys
    values = depth * hidden + per_layer if plan.run.engine_plan.tuning.recomputes else depth * per_layer
    return values * dtype.itemsize
