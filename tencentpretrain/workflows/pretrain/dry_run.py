"""What `--dry_run` prints."""

import json

import torch

from tencentpretrain.layers.attention import cpu_trains_plainly
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

_SAMPLED_EXAMPLES = 256


def describe_plan(plan: PretrainPlan) -> str:
    """Summarise the run, and then spell out its settled settings as JSON."""
    settings = {name: value for name, value in plan.resolved.items() if value is not None}
    return "\n".join([*summarise_plan(plan), "", json.dumps(settings, indent=2)])


def summarise_plan(plan: PretrainPlan) -> list[str]:
    """Spell the model, the data, the run's length and its memory, in a line each."""
    with torch.device("meta"):
        model = plan.model()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    config, length, optim, data = plan.config, plan.length, plan.optim, plan.recipe.config
    splits = [f"{len(loader):,} {split}" for split, loader in plan.loaders.items()]
    rows = f" of up to {data.seq_length} tokens" if plan.objective.dataset.has_text else ""
    validation = "" if "valid" in plan.loaders else "; no validation (--split 98,2 adds it)"
    return [
        f"model: {_describe_model(plan)}",
        f"parameters: {parameters:,} ({trained:,} trained)",
        f"data: {data.data_processor}, {', '.join(splits)} examples{rows}{validation}",
        f"length: {config.total_steps:,} steps, about {length.tokens_in_all:,} tokens",
        f"epochs: {length.examples_in_all / length.examples_per_epoch:.2f}",
        f"tokens per update: about {length.tokens_per_update:,.0f} in {length.examples_per_update:.0f} examples",
        f"optimizer: {optim.optimizer} at rate {optim.learning_rate:g}, {optim.scheduler} schedule",
        f"memory estimate: {_describe_memory(plan, parameters, trained)}",
        *(map(str, plan.shares) if plan.loaders["train"].sources else ()),
    ]


def _describe_model(plan: PretrainPlan) -> str:
    shapes = [f"{side.encoder} of {side.layers_num} layers x {side.hidden_size}" for side in plan.model_config.sides]
    if plan.model_config.decoder:
        shapes.append("a decoder")
    return f"{' and '.join(shapes)}, from {plan.source.stored[0] or plan.config.config_path}"


def _describe_memory(plan: PretrainPlan, parameters: int, trained: int) -> str:
    config, loader, start = plan.config, plan.loaders["train"], int(plan.length.done.examples)
    sample = loader.batch(plan.order.between(start, start + min(len(loader), _SAMPLED_EXAMPLES)), config.seed)
    longest_example = sum(stream.layout.longest for stream in sample.streams.values())
    each = plan.run.engine_class.bytes_per_parameter(plan.run.engine_plan, plan.ranks)
    memory = {name: size * (parameters if name == "weights" else trained) for name, size in each.items()}
    memory["activations"] = (config.batch_tokens or config.batch_size * longest_example) * _bytes_per_token(plan)
    parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in memory.items())
    return f"{sum(memory.values()) / 2**30:.2f} GiB per process on {plan.run.engine_plan.hardware} ({parts})"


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
