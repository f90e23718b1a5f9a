"""Run an update's batches through the stages of a pipeline, on torch's 1F1B schedules."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from tencentpretrain.batch import Batch, LossTerm, Section, Terms, add_terms
from tencentpretrain.engines.base import Passes
from tencentpretrain.engines.mesh.parts import layers_of_stage, scheduled_batches
from tencentpretrain.engines.mesh.placement import Root
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.layers.sizing import fixed_size, pad_rows
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.mesh import Grid

Loss = Callable[[Passes, Batch, int, Any], tuple[Terms, Tensor]]
"""Takes a batch, its dropout seed, and what to call in place of the model."""


class _Handover(Exception):
    """Carries a stage's states out through the objective, which expects loss terms of the model."""


class _Stage(nn.Module):
    """Hides the model from torch's stage, which would keep whole gradients under FSDP until the update ends."""

    def __init__(self, run: Callable[[int, Tensor, int], Tensor], stage: int) -> None:
        super().__init__()
        self._run, self._stage = run, stage

    def forward(self, states: Tensor, number: Tensor) -> Tensor:
        return self._run(self._stage, states, int(number))


class _Prepared(NamedTuple):
    batches_num: int
    rows: int
    schedule: Any


class Pipeline:
    """This rank's stages. Every stage has the same batches, so only states travel, padded to one number of rows."""

    def __init__(self, root: Root, plan: EnginePlan, grid: Grid, loss: Loss) -> None:
        self._root, self._loss, self._parallel, self._device = root, loss, plan.parallel, plan.hardware.device
        self._group, self._last = grid.mesh.get_group("pipeline"), plan.parallel.stages - 1
        self._own_stages = range(grid.stage, plan.parallel.stages, grid.shape.pipeline)
        self._prepared: dict[bool, _Prepared] = {}  # By whether it trains.
        self._rows = 0  # Of the states that travel. It only grows, since each change needs new schedules.
        self._passes: Passes  # Of the run in progress, as are the sums.
        self._sums = Terms()

    def run(self, passes: Passes, trains: bool) -> Terms:
        """Run the batches forward and, if it `trains`, backward. Every stage returns the terms."""
        count, (first, seed) = scheduled_batches(len(passes.batches), self._parallel), passes.batches[0]
        fillers = [(dataclasses.replace(first, is_filler=True), seed)] * (count - len(passes.batches))
        self._passes, self._sums = passes._replace(batches=passes.batches + fillers), Terms()
        self._rows = max(self._rows, *(fixed_size(batch.streams["src"].layout.tokens) for batch, _ in passes.batches))
        schedule, numbers = self._schedule(count, trains), torch.arange(count)
        inputs = [numbers] if 0 in self._own_stages else []
        try:
            (schedule.step if trains else schedule.eval)(*inputs, number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:  # torch wraps whatever a stage raises.
            raise error.__cause__ or error from None
        of_last = distributed.collect({name: term.numbers() for name, term in self._sums.items()}, self._group)[-1]
        return {name: LossTerm.of(*numbers) for name, numbers in of_last.items()}

    def _run_stage(self, stage: int, states: Tensor, number: int) -> Tensor:
        layers = layers_of_stage(stage, self._last + 1, self._root.model.config.require("layers_num"))

        def model(batch: Batch, predict: bool = False) -> Any:
            source = batch.streams["src"]
            section = Section(layers, states[: source.layout.tokens] if stage else None)
            batch = dataclasses.replace(batch, streams={"src": dataclasses.replace(source, section=section)})
            if stage == self._last:
                return self._root(batch, predict)
            raise _Handover(self._root(batch, ends_early=True))

        batch, seed = self._passes.batches[number]
        try:
            terms, loss = self._loss(self._passes, batch, seed + stage, model)
        except _Handover as handover:
            return pad_rows(handover.args[0].float(), self._rows)
        self._sums = add_terms(self._sums, terms)
        return loss * distributed.data_size()  # Gradients are averaged over the ranks.

    def _schedule(self, count: int, trains: bool) -> Any:
        """A schedule is made for one number of batches of one shape."""
        if trains not in self._prepared or self._prepared[trains][:2] != (count, self._rows):
            stages = [self._new_stage(stage) for stage in self._own_stages]
            options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
            if len(stages) == 1:
                schedule: Any = Schedule1F1B(stages[0], count, **options)
            else:
                schedule = ScheduleInterleaved1F1B(list(stages), count, **options)
            self._prepared[trains] = _Prepared(count, self._rows, schedule)
        return self._prepared[trains].schedule

    def _new_stage(self, stage: int) -> PipelineStage:
        width = self._root.model.config.require("hidden_size")
        states = torch.empty(self._rows, width, device="meta", requires_grad=True)
        taken = states if stage else torch.empty(1, dtype=torch.int64, device="meta")
        given = states if stage < self._last else torch.empty((), device="meta", requires_grad=True)
        module = _Stage(self._run_stage, stage)
        return PipelineStage(module, stage, self._last + 1, self._device, taken, given, group=self._group)
