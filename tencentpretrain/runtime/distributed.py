"""What the ranks of a run say to each other. With one process, each of these does the obvious thing at no cost."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tencentpretrain.errors import Failure

Value = TypeVar("Value")


def rank() -> int:
    """Return this process's number in the run."""
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    """Return how many processes the run has."""
    return dist.get_world_size() if dist.is_initialized() else 1


def data_rank() -> int:
    """Return this process's place among those that see different batches. Every rank does, so far."""
    return rank()


def data_size() -> int:
    """Return how many processes see different batches."""
    return size()


def is_leader() -> bool:
    """Whether this is the rank that writes the run's files."""
    return rank() == 0


def add_up(numbers: Sequence[float]) -> list[float]:
    """Sum each number over the ranks."""
    return _reduce(numbers, dist.ReduceOp.SUM)


def largest(number: float) -> float:
    """Return the largest of the ranks' numbers."""
    return _reduce([number], dist.ReduceOp.MAX)[0]


def _reduce(numbers: Sequence[float], operation: Any) -> list[float]:
    if size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, operation)
    return tensor.tolist()


def add_tensors(tensor: Tensor) -> Tensor:
    """Sum a tensor over the ranks, with gradients."""
    return tensor if size() == 1 else _SumOverRanks.apply(tensor)


def collect(value: Value) -> list[Value]:
    """Return every rank's value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_leader(work: Callable[[], object]) -> None:
    """Run `work` on rank 0 while the others wait. If it fails, all fail alike."""
    failure = None
    try:
        if is_leader():
            work()
    except (Failure, OSError) as error:
        failure = error
    if (first := collect(failure)[0]) is not None:
        raise failure or first


def gather_rows(rows: Tensor) -> tuple[Tensor, int]:
    """Return all ranks' rows end to end, and where this rank's begin. Gradients flow back from every use."""
    if size() == 1:
        return rows, 0
    counts = [int(count) for count in add_up([len(rows) if other == rank() else 0 for other in range(size())])]
    start = sum(counts[: rank()])
    # Zeros around each rank's rows turn the gather into a sum, which takes uneven counts on every backend.
    return _SumOverRanks.apply(torch.nn.functional.pad(rows, (0, 0, start, sum(counts[rank() + 1 :])))), start


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)


# Under ZeRO stage 3 a parameter is empty until the ranks gather it.


def is_sharded(parameter: Tensor) -> bool:
    """Whether this rank holds only a share of the parameter."""
    return hasattr(parameter, "ds_id")


def full_shape(parameter: Tensor) -> torch.Size:
    """Return the shape that the parameter has when it is whole."""
    return getattr(parameter, "ds_shape", parameter.shape)


@contextlib.contextmanager
def whole(parameter: Tensor) -> Iterator[Tensor]:
    """Gather all of the parameter's values, to read or to write. Every rank must ask, in the same order."""
    if not is_sharded(parameter):
        yield parameter
        return
    from deepspeed import zero

    with zero.GatheredParameters([parameter], modifier_rank=0):
        yield parameter
