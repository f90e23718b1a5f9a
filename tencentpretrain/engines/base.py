"""What the Trainer asks of an engine, and the arithmetic that all engines share."""

import contextlib
import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms, add_terms
from tencentpretrain.checkpoint.keys import distinct_tensors
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.adversary import Adversary
from tencentpretrain.engines.prepare import EnginePlan, tune
from tencentpretrain.errors import Diverged
from tencentpretrain.model import Model
from tencentpretrain.optim import build_optimizer, set_rate
from tencentpretrain.optim.muon import Muon
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.shards import whole

Forward = Callable[[Batch, nn.Module], Terms]


class Passes(NamedTuple):
    """One rank's work in an update."""

    batches: list[tuple[Batch, int]]  # Each with its dropout seed.
    forward: Forward
    counts: Mapping[str, float]  # Of each term, over all batches and ranks.


class Outcome:
    """How an update went. Its numbers travel to the host while the device goes on, and `terms` waits only for them."""

    def __init__(self, terms: Terms, is_finite: Tensor) -> None:
        def fetch(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", non_blocking=True)

        self._terms = {
            name: LossTerm(fetch(total), count, fetch(correct)) for name, (total, count, correct) in terms.items()
        }
        self._is_finite, self._arrival = fetch(is_finite), None
        if is_finite.is_cuda or any(term.total.is_cuda for term in terms.values()):
            self._arrival = torch.cuda.current_stream().record_event()

    def terms(self) -> Terms:
        """Return the terms of all ranks. If this raises, the weights are spoilt and must not be saved."""
        if self._arrival is not None:
            self._arrival.synchronize()
        sums = over_ranks(self._terms)
        if not math.isfinite(sum(term.total.item() for term in sums.values())):
            raise Diverged("the loss is not finite")
        if not self._is_finite:
            raise Diverged("the gradient is not finite")
        return sums


class Engine(ABC):
    """Trains a model. Every rank must make the same calls, with the same number of batches."""

    needs_group: ClassVar[bool] = False
    """Whether even a single process must join a process group."""
    module: nn.Module
    """What a training step calls: the model inside whatever keeps the ranks together."""
    shards_weights = False
    """Whether ranks with different batches must run the same modules, to gather their weights."""
    splits_model: ClassVar[bool] = False
    """Whether `weights` gives each rank a part, instead of the leader all."""

    def __init__(self, plan: EnginePlan, build_model: Callable[[], Model], pretraining: bool) -> None:
        self.hardware, self.tuning = plan.hardware, plan.tuning
        self.skipped_steps = 0  # Those in which fp16 overflowed.
        self._loans: list[threading.Event] = []
        self.model = self._place(plan, build_model)
        self.model.chunk_size = plan.run.contrastive_chunk_size
        tune(self.model, plan.tuning)
        self.optimizer = build_optimizer(self.model, plan.optim, pretraining)
        if isinstance(self.optimizer, Muon):
            self.optimizer.compiles = plan.tuning.compiles
            self.optimizer.trains_in_bf16 = plan.hardware.precision_name == "bf16"
        self.adversary = Adversary(plan.adversary, self.model) if plan.adversary.use_adv else None

    @classmethod
    @abstractmethod
    def is_wanted(cls, config: ParallelConfig) -> bool:
        """Whether these flags ask for this engine."""

    @classmethod
    def refusal(cls, plan: EnginePlan) -> str | None:
        """Say why this engine cannot run the plan, if it cannot."""
        return None

    @classmethod
    def model_refusal(cls, plan: EnginePlan, config: ModelConfig) -> str | None:
        """Say why it cannot train this model, if it cannot."""
        return None

    @classmethod
    def memory(cls, plan: EnginePlan, model: Model) -> dict[str, float]:
        """Estimate in bytes what the fullest rank holds besides activations."""
        parameters = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        each = cls.bytes_per_parameter(plan, plan.shape.data)
        return {name: size * (parameters if name == "weights" else trained) for name, size in each.items()}

    @classmethod
    def bytes_per_parameter(cls, plan: EnginePlan, ranks: int) -> dict[str, float]:
        """Estimate what one rank holds for a trained parameter."""
        return {"weights": 4, "gradients": 4, "optimizer": {"adamw": 8, "muon": 6}.get(plan.optim.optimizer, 0)}

    def update(
        self, batches: Sequence[Batch], seeds: Sequence[int], forward: Forward, rate: float, number: int
    ) -> Outcome:
        """Take the optimizer step `number`, from 1, on batches with a dropout seed each. It waits for no GPU."""
        # Each term is divided by its count over the whole update, so how the update is cut up does not matter.
        names = list(count_terms(batches[0]))
        own_counts = [sum(count_terms(batch)[name] for batch in batches if not batch.is_filler) for name in names]
        counts = dict(zip(names, distributed.add_up(own_counts), strict=True))
        passes = Passes(list(zip(batches, seeds, strict=True)), forward, counts)
        self.module.train()
        sums = self.accumulate(passes, ends_update=self.adversary is None)
        while self._loans:
            self._loans.pop().wait()
        if self.adversary is not None:
            with self.adversary.attacking(functools.partial(self._gradients, passes)):
                self.accumulate(passes, ends_update=True)
        set_rate(self.optimizer, rate, number - self.skipped_steps)
        return Outcome(sums, torch.as_tensor(self._step()))

    def accumulate(self, passes: Passes, ends_update: bool) -> Terms:
        """Run each batch forward and backward, and return this rank's terms."""
        sums: Terms = {}
        for done, (batch, seed) in enumerate(passes.batches, 1):
            with self._accumulating(is_last=ends_update and done == len(passes.batches)):
                terms, loss = self._loss(passes, batch, seed, self.module)
                self._backward(loss * distributed.data_size())  # Gradients are averaged over the ranks.
            sums = add_terms(sums, terms)
        return sums

    def measure(self, batches: Iterable[Batch], forward: Forward) -> Terms:
        """Return the terms of all ranks' batches, without training."""
        with self.evaluating() as model:
            return measure(batches, forward, model, self.hardware.device)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """Yield the module to call for validation."""
        self.module.eval()
        with torch.no_grad(), self._autocast(training=False):
            yield self.model

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that this rank is to save, each under the first of its stored names."""
        if not (self.splits_model or distributed.is_leader()):
            return {}
        own = {name: tensor for name, tensor in distinct_tensors(self.model).items() if not tensor.is_meta}
        # A buffer may change in the forward pass, while it is being saved.
        return {name: one if isinstance(one, nn.Parameter) else one.clone() for name, one in own.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the rest that it is to save. Any engine can resume `optimizer`, which goes by parameter name."""
        return {"optimizer": self._own_optimizer_state(), "skipped_steps": self.skipped_steps}

    def lend(self) -> threading.Event:
        """Leave the weights and the optimizer's state as they are until the returned event is set."""
        self._loans.append(threading.Event())
        return self._loans[-1]

    def resume(self, state: State) -> None:
        """Take up the weights and the rest of a saved state."""
        for name, tensor in distinct_tensors(self.model).items():
            if name in state.names and not tensor.is_meta:  # Another stage of the pipeline holds that one.
                with whole(tensor):
                    state.weights.fill(state.names[name], tensor)
        self._resume_optimizer(state)
        self.skipped_steps = state.engine.get("skipped_steps", 0)

    @abstractmethod
    def _own_optimizer_state(self) -> dict[str, dict[str, Any]]: ...

    @abstractmethod
    def _resume_optimizer(self, state: State) -> None: ...

    @abstractmethod
    def _place(self, plan: EnginePlan, build_model: Callable[[], Model]) -> Model:
        """Set the process up, and build the model where this engine wants it."""

    @abstractmethod
    def _autocast(self, training: bool) -> contextlib.AbstractContextManager[Any]: ...

    @abstractmethod
    def _accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the forward and backward pass of one batch."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _step(self) -> Tensor | bool:
        """Apply the gradients and clear them. False if they are not finite, beyond fp16's routine overflows."""

    def _loss(self, passes: Passes, batch: Batch, seed: int, module: nn.Module) -> tuple[Terms, Tensor]:
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with self._autocast(training=True):
            terms = _terms(batch.to(self.hardware.device), passes.forward, module)
        return terms, torch.stack([term.total / max(1, passes.counts[name]) for name, term in terms.items()]).sum()

    def _gradients(self, passes: Passes, weights: Sequence[Tensor]) -> list[Tensor]:
        losses = (self._loss(passes, batch, seed, self.model)[1] for batch, seed in passes.batches)
        each = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses)
        return [distributed.add_tensors(functools.reduce(torch.add, own)) for own in zip(*each, strict=True)]


def is_own_turn(number: int) -> bool:
    """Tell whether this rank saves the state of the parameter with that number, if any rank could."""
    return number % distributed.size() == distributed.rank()


def count_terms(batch: Batch) -> dict[str, int]:
    """Tell, before the forward pass, how many items each term of the batch's loss will count."""
    return {name: len(labels) for name, labels in batch.labels.items()}


def measure(batches: Iterable[Batch], forward: Forward, model: nn.Module, device: torch.device) -> Terms:
    """Add up the terms of all ranks' batches."""
    sums: Terms = {}
    for batch in batches:
        sums = add_terms(sums, _terms(batch.to(device), forward, model))
    return over_ranks(sums)


def _terms(batch: Batch, forward: Forward, model: nn.Module) -> Terms:
    counts, terms = count_terms(batch), forward(batch, model)
    if batch.is_filler:
        return {name: LossTerm(term.total * 0, 0, term.correct * 0) for name, term in terms.items()}
    for name, term in terms.items():
        if term.count != counts.get(name):
            raise ValueError(f"the term {name!r} must count as many items as the batch has labels of that name")
    return terms


def over_ranks(terms: Terms) -> Terms:
    """Add up the terms of the ranks that see different batches, on the host."""
    own = {name: term.numbers() for name, term in terms.items()}
    sums = iter(distributed.add_up([number for numbers in own.values() for number in numbers]))
    return {name: LossTerm.of(*islice(sums, len(numbers))) for name, numbers in own.items()}
