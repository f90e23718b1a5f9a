"""Where the rows of a flat stream lie in the rectangles that attention works on.

One rectangle with a line per sequence wastes work on padding, and one rectangle per sequence wastes it on kernel
launches. So either sequences of like length form a few groups, or short ones share the lines of a single rectangle.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.batch import Ints, Layout
from tencentpretrain.layers.tuning import let_vary

EMPTY = -1


class Rectangles:
    """Moves rows between [T, ...] and one [b, width, ...] per grid."""

    def __init__(self, layout: Layout, grids: list[Ints], rows_num: int, always_moves: bool = False) -> None:
        """A grid holds the row of the stream at each of its slots, or EMPTY. Rows from T to `rows_num` have no slot."""
        rows = np.concatenate([grid.ravel() for grid in grids])
        self._slots = None
        if not always_moves and np.array_equal(rows, np.arange(rows_num)):
            self._grids = [layout.positions.new_empty(grid.shape) for grid in grids]  # Only their shapes are read.
            return
        slots = np.full(rows_num, EMPTY)
        slots[rows[rows != EMPTY]] = np.flatnonzero(rows != EMPTY)
        self._grids, self._slots = [layout.tensor(grid) for grid in grids], layout.tensor(slots)

    @property
    def widths(self) -> list[int]:
        """Return the number of slots in a line of each rectangle."""
        return [grid.shape[1] for grid in self._grids]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Lay the rows out in rectangles. An empty slot gets some row: it is masked as a key and dropped as a query."""
        if self._slots is not None:
            flat = _Move.apply(flat, self._rows(), self._slots)
        parts = flat.split([grid.numel() for grid in self._grids]) if len(self._grids) > 1 else [flat]
        return [part.unflatten(0, grid.shape) for part, grid in zip(parts, self._grids, strict=True)]

    def join(self, rectangles: list[Tensor]) -> Tensor:
        """Undo `split`, giving [T, ...] again."""
        flat = _end_to_end([rectangle.flatten(0, 1) for rectangle in rectangles])
        return flat if self._slots is None else _Move.apply(flat, self._slots, self._rows())

    def let_vary(self) -> None:
        """Tell the compiler that all these sizes change from batch to batch."""
        let_vary(self._slots, 0)
        for grid in self._grids:
            let_vary(grid, 0, 1)

    def _rows(self) -> Tensor:
        return _end_to_end([grid.flatten() for grid in self._grids])


class _Move(torch.autograd.Function):
    """Picks rows. Each counts at one place only, so the backward pass can pick too, and need not scatter and add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
        ctx.save_for_backward(destinations)
        return x.index_select(0, sources.clamp(min=0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (destinations,) = ctx.saved_tensors
        is_used = (destinations != EMPTY).to(grad.dtype).view(-1, *[1] * (grad.dim() - 1))
        return grad.index_select(0, destinations.clamp(min=0)).mul_(is_used), None, None


def _end_to_end(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class Grids(NamedTuple):
    """Holds one rectangle's queries and keys."""

    queries: Ints
    keys: Ints

    @property
    def pairs(self) -> int:
        """Count the query-key pairs that attention computes, empty slots included."""
        return self.queries.size * self.keys.shape[1]


def group_by_length(query_lengths: Ints, key_lengths: Ints, group_cost: int) -> list[Ints]:
    """Split the sequences, longest first, wherever that saves more padding than a group costs."""

    def split(members: Ints) -> list[Ints]:
        if len(members) == 1:
            return [members]
        head = area_of_prefixes(members)
        tail = area_of_prefixes(members[::-1])[::-1]
        areas = head[:-1] + tail[1:]
        cut = int(areas.argmin()) + 1
        if head[-1] - areas[cut - 1] <= group_cost:
            return [np.sort(members)]
        return split(members[:cut]) + split(members[cut:])

    def area_of_prefixes(members: Ints) -> Ints:
        widest = np.maximum.accumulate
        return np.arange(1, len(members) + 1) * widest(query_lengths[members]) * widest(key_lengths[members])

    return split(np.argsort(-query_lengths * key_lengths, kind="stable"))


def grid_of(layout: Layout, members: Ints, width: int) -> Ints:
    """Return a grid with a line for each of these sequences."""
    steps = np.arange(width)
    return np.where(steps < layout.lengths[members, None], layout.offsets[members, None] + steps, EMPTY)


def pack(queries: Layout, keys: Layout, query_width: int, key_width: int) -> Grids:
    """Put each sequence, longest first, into the first line that has room for both its queries and its keys."""
    lengths = np.stack([queries.lengths, keys.lengths], axis=1)
    widths, used = np.array([query_width, key_width]), np.zeros_like(lengths)
    grids = Grids(*(np.full((len(lengths), width), EMPTY) for width in widths))
    for sequence in np.argsort(-lengths.sum(1), kind="stable"):
        line = (used + lengths[sequence] <= widths).all(1).argmax()
        for grid, layout, start in zip(grids, (queries, keys), used[line], strict=True):
            rows = np.arange(layout.offsets[sequence], layout.offsets[sequence + 1])
            grid[line, start : start + len(rows)] = rows
        used[line] += lengths[sequence]
    lines = np.count_nonzero(used.any(1))
    return Grids(grids.queries[:lines], grids.keys[:lines])
