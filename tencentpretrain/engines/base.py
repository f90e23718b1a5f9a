"""What the Trainer asks of an engine, and the arithmetic that all engines share."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms, add_terms
from tencentpretrain.checkpoint.weights import host_values
from tencentpretrain.engines.adversary import Adversary
from tencentpretrain.errors import Diverged
from tencentpretrain.layers.tuning import Tuning
from tencentpretrain.model import Model
from tencentpretrain.optim import set_rate
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.hardware import Hardware

Forward = Callable[[Batch, nn.Module], Terms]


class Outcome:
    """How an update went. Its numbers travel to the host while the device goes on, and `terms` waits only for them."""

    def __init__(self, terms: Terms, is_finite: Tensor) -> None:
        def fetch(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", non_blocking=True)

        self._terms = {
            name: LossTerm(fetch(total), count, fetch(correct)) for name, (total, count, correct) in terms.items()
        }
        self._is_finite, self._arrival = fetch(is_finite), None
        if any(term.total.is_cuda for term in terms.values()):
            self._arrival = torch.cuda.current_stream().record_event()

    def terms(self) -> Terms:
        """Those of all ranks. If this raises, the weights are spoilt and must not be saved."""
        if self._arrival is not None:
            self._arrival.synchronize()
        sums = _over_ranks(self._terms)
        if not math.isfinite(sum(term.total.item() for term in sums.values())):
            raise Diverged("the loss is not finite")
        if not self._is_finite:
            raise Diverged("the gradient is not finite")
        return sums


class Engine(ABC):
    """Every rank must make the same calls, with the same number of batches."""

    module: nn.Module
    """What a training step calls: the model inside whatever keeps the ranks together."""

    optimizer: torch.optim.Optimizer
    shards_weights = False
    tuning = Tuning()
    adversary: Adversary | None = None

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware

    def update(
        self, batches: Sequence[Batch], seeds: Sequence[int], forward: Forward, rate: float, number: int
    ) -> Outcome:
        """The optimizer step `number`, from 1, on `batches`, each with its own dropout seed. It waits for no GPU."""
        # Each term is divided by its count over the whole update, so how the update is cut up does not matter.
        names = list(batches[0].labels)
        own_counts = [sum(len(batch.labels[name]) for batch in batches if not batch.is_filler) for name in names]
        counts = dict(zip(names, distributed.add_up(own_counts), strict=True))
        self.module.train()
        passes = list(zip(batches, seeds, strict=True))

        def run(batch: Batch, seed: int, module: nn.Module) -> tuple[Terms, Tensor]:
            self._seed(seed)
            with self._autocast(training=True):
                terms = self._terms(batch, forward, module)
            return terms, torch.stack([term.total / max(1, counts[name]) for name, term in terms.items()]).sum()

        def accumulate(ends_update: bool) -> Terms:
            sums: Terms = {}
            for done, (batch, seed) in enumerate(passes, 1):
                with self._accumulating(is_last=ends_update and done == len(passes)):
                    terms, loss = run(batch, seed, self.module)
                    self._backward(loss * distributed.size())  # Gradients are averaged over the ranks.
                sums = add_terms(sums, terms)
            return sums

        def gradients(weights: Sequence[Tensor]) -> list[Tensor]:
            each = (torch.autograd.grad(run(*one, self.model)[1], weights, materialize_grads=True) for one in passes)
            return [distributed.add_tensors(functools.reduce(torch.add, own)) for own in zip(*each, strict=True)]

        sums = accumulate(ends_update=self.adversary is None)
        if self.adversary is not None:
            with self.adversary.attacking(gradients):
                accumulate(ends_update=True)
        set_rate(self.optimizer, rate, number)
        return Outcome(sums, torch.as_tensor(self._step()))

    def measure(self, batches: Iterable[Batch], forward: Forward) -> Terms:
        """The terms of all ranks' batches, without training."""
        sums: Terms = {}
        with self.evaluating() as model:
            for batch in batches:
                sums = add_terms(sums, self._terms(batch, forward, model))
        return _over_ranks(sums)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with torch.no_grad(), self._autocast(training=False):
            yield self.model.eval()

    def weights(self) -> dict[Tensor, Tensor]:
        """The values of each of the model's tensors, whole and on the host. Only the leader can count on them."""
        return host_values(self.model)

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """For the leader: optimizer state by parameter name and whole, so any engine can resume from any other."""

    @abstractmethod
    def load_state_dict(self, saved: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        """The model already holds `weights`, but perhaps in 16 bits."""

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

    def _terms(self, batch: Batch, forward: Forward, model: nn.Module) -> Terms:
        terms = forward(batch.to(self.hardware.device), model)
        if batch.is_filler:
            return {name: LossTerm(term.total * 0, 0, term.correct * 0) for name, term in terms.items()}
        for name, term in terms.items():
            if name not in batch.labels or term.count != len(batch.labels[name]):
                raise ValueError(f"the term {name!r} must count as many items as the batch has labels of that name")
        return terms

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.hardware.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _over_ranks(terms: Terms) -> Terms:
    """Also brings them to the host."""
    own = {name: term.numbers() for name, term in terms.items()}
    sums = iter(distributed.add_up([number for numbers in own.values() for number in numbers]))
    return {name: LossTerm.of(*islice(sums, len(numbers))) for name, numbers in own.items()}
