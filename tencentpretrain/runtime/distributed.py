"""What the ranks of a run say to each other. With one process, each of these does the obvious thing at no cost.

Ranks that split a model between them see the same batches, so sums run only over those that see different ones.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tencentpretrain.errors import Failure, as_failure
from tencentpretrain.runtime.mesh import current_grid

Value = TypeVar("Value")


def rank() -> int:
    """Return this process's number in the run."""
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    """Return how many processes the run has."""
    return dist.get_world_size() if dist.is_initialized() else 1


def data_rank() -> int:
    """Return this process's place among those that see different batches."""
    grid = current_grid()
    return rank() if grid is None else grid.data_rank


def data_size() -> int:
    """Return how many processes see different batches."""
    grid = current_grid()
    return size() if grid is None else grid.shape.data


def data_group() -> Any:
    """Return the group of those processes, or None for that of all."""
    grid = current_grid()
    return None if grid is None else grid.data_group


def is_leader() -> bool:
    """Whether this is the rank that writes the run's files."""
    return rank() == 0


def add_up(numbers: Sequence[float]) -> list[float]:
    """Sum each number over the ranks that see different batches."""
    return list(numbers) if data_size() == 1 else _reduce(numbers, dist.ReduceOp.SUM, data_group())


def largest(number: float) -> float:
    """Return the largest of all ranks' numbers."""
    return number if size() == 1 else _reduce([number], dist.ReduceOp.MAX, None)[0]


def _reduce(numbers: Sequence[float], operation: Any, group: Any) -> list[float]:
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, operation, group)
    return tensor.tolist()


def add_tensors(tensor: Tensor) -> Tensor:
    """Sum a tensor over the ranks that see different batches, with gradients."""
    return tensor if data_size() == 1 else _SumOverRanks.apply(tensor)


def collect(value: Value, group: Any = None) -> list[Value]:
    """Return the value of every rank of the group, or of the run, in the order of the ranks."""
    values = [value] * (size() if group is None else group.size())
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def collect_results(value: Value) -> list[Value]:
    """Return the values of the ranks that see different batches, in their order."""
    return [value] if data_size() == 1 else collect(value, data_group())


def together(work: Callable[[], object], group: Any = None) -> None:
    """Run `work`, and wait until every rank has run its own. If that of one fails, all fail alike."""
    # In the foreground, an unforeseen error ends the process and so the run. A thread must pass it on.
    caught = (Failure, OSError) if group is None else Exception
    own: BaseException | None = None
    try:
        work()
    except caught as error:
        own = error
    told = own and (as_failure(own) or Failure(f"rank {rank()} failed: {own!r}"))
    if first := next(filter(None, collect(told, group)), None):
        raise own or first


def on_leader(work: Callable[[], object], group: Any = None) -> None:
    """Run `work` on rank 0 while the others wait. If it fails, all fail alike."""
    together(work if is_leader() else lambda: None, group)


def gather_rows(rows: Tensor) -> tuple[Tensor, int]:
    """Return all batches' rows end to end, and where this rank's begin. Gradients flow back from every use."""
    own, ranks = data_rank(), data_size()
    if ranks == 1:
        return rows, 0
    counts = [int(count) for count in add_up([len(rows) if other == own else 0 for other in range(ranks)])]
    start = sum(counts[:own])
    # Zeros around each rank's rows turn the gather into a sum, which takes uneven counts on every backend.
    return _SumOverRanks.apply(torch.nn.functional.pad(rows, (0, 0, start, sum(counts[own + 1 :])))), start


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=data_group())
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)
