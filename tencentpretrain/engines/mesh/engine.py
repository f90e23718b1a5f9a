"""One update of a model that is split over pipeline x replicate x shard x tensor ranks."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Terms, add_terms
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.base import Engine, Forward, Passes, over_ranks
from tencentpretrain.engines.mesh.deferred import DeferredWeights
from tencentpretrain.engines.mesh.memory import memory_of_fullest_rank
from tencentpretrain.engines.mesh.parts import scheduled_batches
from tencentpretrain.engines.mesh.refusals import model_refusal, run_refusal
from tencentpretrain.engines.prepare import EnginePlan
from tencentpretrain.model import Model
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.mesh import current_grid
from tencentpretrain.runtime.shards import local, mesh_of
from tencentpretrain.runtime.versions import check_release

logger = logging.getLogger(__name__)

_VALIDATED_PER_STAGE = 4  # Batches in one run of the schedule.


class MeshEngine(Engine):
    """Keeps fp32 weights, as DTensors where they are split. torch's engines are slow to import, so only it does."""

    needs_group = splits_model = True
    module: Any

    def __init__(self, plan: EnginePlan, build_model: Callable[[], Model], pretraining: bool) -> None:
        check_release("splitting a model", "torch", torch.__version__, oldest="2.13", newest="2.13")
        # It advises its callers on how to gather over two axes, which no user can act on.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        grid = current_grid()
        assert grid is not None
        self._grid, self._max_grad_norm, self.shards_weights = grid, plan.optim.max_grad_norm, plan.gathers_weights
        super().__init__(plan, build_model, pretraining)
        shared = sorted({holders for holders in self._holders.values() if len(holders) > 1})
        self._sharers = {holders: grid.group_of_stages(holders) for holders in shared}
        self._own = {name: one for name, one in self.model.named_parameters() if not one.is_meta}
        self._pipeline = None
        if grid.shape.pipeline > 1:
            from tencentpretrain.engines.mesh.pipeline import Pipeline

            self._pipeline = Pipeline(self.module, plan, grid, self._loss)
            if (needed := scheduled_batches(plan.run.accumulation_steps, plan.parallel)) > plan.run.accumulation_steps:
                logger.warning(
                    "The pipeline runs %d batches per update, and --accumulation_steps fills only %d; "
                    "raise that, and lower --batch_size to match",
                    *(needed, plan.run.accumulation_steps),
                )

    @classmethod
    def is_wanted(cls, config: ParallelConfig) -> bool:
        return config.uses_mesh

    @classmethod
    def refusal(cls, plan: EnginePlan) -> str | None:
        return run_refusal(plan)

    @classmethod
    def model_refusal(cls, plan: EnginePlan, config: ModelConfig) -> str | None:
        return model_refusal(plan, config)

    @classmethod
    def memory(cls, plan: EnginePlan, model: Model) -> dict[str, float]:
        return memory_of_fullest_rank(plan, model, cls.bytes_per_parameter(plan, 1))

    def accumulate(self, passes: Passes, ends_update: bool) -> Terms:
        if self._pipeline is None:
            return super().accumulate(passes, ends_update)
        return self._pipeline.run(passes, trains=True)

    def measure(self, batches: Iterable[Batch], forward: Forward) -> Terms:
        if self._pipeline is None:
            return super().measure(batches, forward)
        sums, remaining = Terms(), iter(batches)
        with self.evaluating():
            while group := list(islice(remaining, _VALIDATED_PER_STAGE * self._grid.shape.pipeline)):
                passes = Passes([(batch, 0) for batch in group], forward, dict.fromkeys(group[0].labels, 1))
                sums = add_terms(sums, self._pipeline.run(passes, trains=False))
        return over_ranks(sums)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with super().evaluating() as model:
            self.module(None)  # Generation calls the model's parts one by one.
            yield model
        if self.shards_weights:
            self.module.reshard()

    def _own_optimizer_state(self) -> dict[str, dict[str, Any]]:
        return {name: self.optimizer.state[one] for name, one in self._own.items() if one in self.optimizer.state}

    def _resume_optimizer(self, state: State) -> None:
        def allocate(parameter: Tensor, outline: Tensor) -> Tensor:
            if outline.shape == parameter.shape:
                return torch.empty_like(parameter)
            return torch.empty_like(outline, device=self.hardware.device)

        for name, parameter in self._own.items():
            if saved := state.optimizer_state(name, functools.partial(allocate, parameter)):
                self.optimizer.state[parameter] = saved

    def _place(self, plan: EnginePlan, build_model: Callable[[], Model]) -> Model:
        from tencentpretrain.engines.mesh.placement import Placement

        # Whoever splits a model is short of memory.
        plan.hardware.set_up_for_training(plan.run.deterministic, keep_freed=False)
        with DeferredWeights() as deferred:
            model = build_model()
        placement = Placement(model, deferred, plan, self._grid)
        self.module, self._holders = placement.root, placement.holders
        dist.all_reduce(torch.zeros(()))  # Stages may end long apart, and only the group of all waits so long.
        return model

    def _autocast(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        # FSDP gathers the layers in the type of training, also to validate.
        return self.hardware.autocast(self.module.training or self.shards_weights)

    def _accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # Waiting for the last batch would mean keeping whole gradients.

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def _step(self) -> Tensor:
        gradients, squares = [], torch.zeros((), device=self.hardware.device)
        for name, parameter in self._own.items():
            if parameter.grad is not None:
                gradients.append(self._whole_update_gradient(parameter, self._holders[name]))
                squares += torch.linalg.vector_norm(gradients[-1]).square() / self._copies(name, parameter)
        dist.all_reduce(squares)
        if self._max_grad_norm and gradients:
            torch._foreach_mul_(gradients, (self._max_grad_norm / (squares.sqrt() + 1e-6)).clamp(max=1))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return squares.isfinite()

    def _whole_update_gradient(self, parameter: Any, holders: tuple[int, ...]) -> Tensor:
        """Add what torch's engines leave to their user, and return this rank's share of the gradient."""
        if mesh_of(parameter) is not None:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        elif self.shards_weights:  # FSDP takes no scalar.
            parameter.grad = distributed.add_tensors(parameter.grad) / distributed.data_size()
        if len(holders) > 1:
            dist.all_reduce(local(parameter.grad), group=self._sharers[holders])
        return local(parameter.grad)

    def _copies(self, name: str, parameter: Any) -> int:
        """Count the ranks that hold the same share of a parameter."""
        copies = len(self._holders[name]) * self._grid.shape.data * self._grid.shape.tensor
        for axis, placement in enumerate(getattr(parameter, "placements", ())):
            if not placement.is_replicate():
                copies //= parameter.device_mesh.size(axis)
        return copies
