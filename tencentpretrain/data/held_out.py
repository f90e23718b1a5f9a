"""Take held-out documents from all over a dataset, and so from all the files that it was made of.

Loaders serve a range of documents, so the dataset is shown to them in another order: training, validation, test.
Saved runs depend on this order. A change to it needs a new value of --hold_out.
"""

import bisect
import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.columns import Numbers
from tencentpretrain.data.order import permute
from tencentpretrain.data.store import Dataset

_LEAST_STRETCHES = 100


def spread_splits(dataset: Dataset, train: int, valid: int, test: int) -> Dataset:
    """Reorder the first documents into splits of these sizes, to which each stretch of the dataset gives its share.

    A stretch gives neighbours, since single lines of an article would be easy to predict from the others.
    """
    stretches = min(max(valid, test), max(_LEAST_STRETCHES, math.isqrt(valid + test)))
    edges = (np.outer(np.arange(stretches + 1), [train, valid, test]) + stretches // 2) // stretches
    trained, validated, tested = np.diff(edges, axis=0).T
    # At a fixed place in each stretch, a table whose labels take turns might hold out only one label.
    before = permute(np.arange(stretches), 1 << 32, (0,)) % (trained + 1)
    lengths = np.column_stack([before, validated, tested, trained - before]).ravel()
    order = np.argsort(np.tile([0, 1, 2, 0], stretches), kind="stable")
    stops = lengths.cumsum()[order]
    runs = list(map(range, stops - lengths[order], stops))
    return ReorderedDataset(dataset, [*runs, range(train + valid + test, dataset.documents_num)])


class ReorderedDataset(Dataset):
    """Serves runs of a dataset's documents end to end, without copying them."""

    def __init__(self, dataset: Dataset, runs: Sequence[range]) -> None:
        self.path, self.about, self.fingerprint = dataset.path, dataset.about, dataset.fingerprint
        self.documents, runs = _reorder_offsets(dataset.documents, runs)
        self.examples, runs = _reorder_offsets(dataset.examples, runs)
        self.items, runs = _reorder_offsets(dataset.items, runs)
        self.tokens = _Runs(dataset.tokens, runs, [0] * len(runs))


class _Runs(Numbers):
    """Joins runs of a column, and adds to the values of each run its shift."""

    def __init__(self, column: Numbers, runs: Sequence[range], shifts: Sequence[int]) -> None:
        self._column, self._runs, self._shifts = column, runs, shifts
        self._starts = list(accumulate(map(len, runs), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Ints:
        parts, stop = [], min(stop, len(self))
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            wanted = self._runs[number][start - self._starts[number] : stop - self._starts[number]]
            parts.append(self._column.read(wanted.start, wanted.stop) + self._shifts[number])
            start += len(wanted)
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.int64), *parts])


def _reorder_offsets(offsets: Numbers, runs: Sequence[range]) -> tuple[Numbers, list[range]]:
    """Return a column of offsets in the order of `runs`, and the runs of the column that it points into."""
    closed = [*runs, range(len(offsets) - 1, len(offsets))]  # Offsets end with one value more.
    targets = [range(offsets[run.start], offsets[run.stop]) for run in runs]
    new_starts = accumulate(map(len, targets), initial=0)
    shifts = [new - offsets[run.start] for new, run in zip(new_starts, closed, strict=True)]
    return _Runs(offsets, closed, shifts), targets
