"""The plan in ten lines."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tencentpretrain.budgeted.devices import Devices
from tencentpretrain.budgeted.outputs import Outputs
from tencentpretrain.budgeted.steps import Step
from tencentpretrain.config import ModelConfig, OptimConfig
from tencentpretrain.workflows.pretrain.plan import PretrainPlan


class Facts(NamedTuple):
    """What `pretrain` makes of its flags."""

    model: ModelConfig
    optim: OptimConfig
    parameters: int
    row_length: int
    accumulation_steps: int
    updates: int
    update_tokens: float
    train_tokens: float
    valid_tokens: float

    @property
    def epochs(self) -> float:
        """How often the run sees its training text."""
        return self.updates * self.update_tokens / self.train_tokens


def facts_of(plan: PretrainPlan) -> Facts:
    """Collect the figures of a run, without allocating its weights."""
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in plan.model().parameters())
    config, length = plan.config, plan.length
    row_tokens = length.tokens_per_update / length.examples_per_update
    return Facts(
        model=plan.model_config,
        optim=plan.optim,
        parameters=parameters,
        row_length=plan.recipe.config.seq_length,
        accumulation_steps=config.accumulation_steps,
        updates=max(1, config.total_steps // config.accumulation_steps),
        update_tokens=length.tokens_per_update,
        train_tokens=row_tokens * len(plan.loaders["train"]),
        valid_tokens=row_tokens * len(plan.loaders.get("valid", ())),
    )


def describe(
    facts: Facts,
    by_file: bool,
    kind: str,
    devices: Devices,
    seconds: float,
    advice: str,
    outputs: Outputs,
    steps: Sequence[Step],
) -> list[str]:
    """Spell the choices, and then the commands that make the same model."""
    model, optim = facts.model, facts.optim
    processes = f" x {devices.ranks}" if devices.ranks > 1 else ""
    return [
        f"text:    {facts.train_tokens:,.0f} tokens to train on and {facts.valid_tokens:,.0f} held out, "
        f"in a vocabulary of {model.vocab_size:,}; each {'file' if by_file else 'line or record'} is a text",
        f"model:   {kind} of depth {model.layers_num} and width {model.hidden_size}, {facts.parameters:,} parameters",
        f"length:  {facts.updates:,} updates of {facts.update_tokens:,.0f} tokens in rows of {facts.row_length}, "
        f"{facts.updates * facts.update_tokens:,.0f} tokens in all",
        f"recipe:  {optim.optimizer} at rate {optim.learning_rate:g} with weight decay {optim.weight_decay:g}, "
        f"{optim.scheduler} schedule",
        f"epochs:  {facts.epochs:.2f}; {advice}",
        f"time:    about {_spell_seconds(seconds)} in all, on {devices.hardware}{processes}",
        f"outputs: {outputs.model}, {outputs.report} and {outputs.export}/. The same run, step by step:",
        *map(str, steps),
    ]


def _spell_seconds(seconds: float) -> str:
    if seconds < 300:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3 * 3600 else f"{seconds / 3600:.1f} h"
