"""What `--dry_run` prints."""

import json

import torch

from tencentpretrain.model import Model
from tencentpretrain.workflows.pretrain.memory import GIB, MemoryEstimate
from tencentpretrain.workflows.pretrain.plan import PretrainPlan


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
        *_describe_memory(plan, model),
        *(map(str, plan.shares) if plan.loaders["train"].sources else ()),
    ]


def _describe_model(plan: PretrainPlan) -> str:
    shapes = [f"{side.encoder} of {side.layers_num} layers x {side.hidden_size}" for side in plan.model_config.sides]
    if plan.model_config.decoder:
        shapes.append("a decoder")
    return f"{' and '.join(shapes)}, from {plan.source.stored[0] or plan.config.config_path}"


def _describe_memory(plan: PretrainPlan, model: Model) -> list[str]:
    estimate, engine = MemoryEstimate(plan, model), plan.run.engine_plan
    memory = estimate.of(engine)
    parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in memory.items())
    lines = [f"memory estimate: {sum(memory.values()) / GIB:.2f} GiB per process on {engine.hardware} ({parts})"]
    if engine.parallel.uses_mesh:
        lines.insert(0, f"layout: {engine.shape}")
    if device_memory := plan.config.device_memory:
        lines.append(f"layout that fits {device_memory:g} GiB: {estimate.suggest_layout(device_memory * GIB)}")
    return lines
