"""Several datasets served as one, each with its share of the examples and its own epochs."""

import bisect
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from tencentpretrain.batch import Batch
from tencentpretrain.data.example import Example
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.order import Draw, Order, permute

_LARGEST_WEIGHT = 10**9
_SHUFFLED_AT_ONCE = 256


class MixedLoader(DataLoader):
    """Numbers the examples of its sources end to end."""

    def __init__(self, sources: Mapping[str, DataLoader]) -> None:
        self.sources, self._loaders = sources, list(sources.values())
        super().__init__(self._loaders[0].seq_length)
        self.reads_media = self._loaders[0].reads_media
        self._starts = list(accumulate(map(len, self._loaders), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def example(self, index: int, rng: np.random.Generator) -> Example:
        source = bisect.bisect_right(self._starts, index) - 1
        return self._loaders[source].example(index - self._starts[source], rng)

    def label_bytes(self) -> int | None:
        return sum(loader.label_bytes() or 0 for loader in self._loaders) or None

    def finish(self, batch: Batch) -> Batch:
        return self._loaders[0].finish(batch)


@dataclass(frozen=True, kw_only=True)
class MixedOrder(Order):
    """Interleaves the sources as evenly as their weights allow, and shuffles each anew in every epoch of its own.

    The arithmetic is exact, so weights that equal the sizes give every example once in each epoch.
    """

    sizes: Sequence[int]
    weights: Sequence[int]
    taken: Sequence[int]
    """How many examples each source had given when these weights began."""

    def between(self, start: int, stop: int) -> list[Draw]:
        firsts, began, draws = list(accumulate(self.sizes, initial=0)), sum(self.taken), []
        for position in range(start, stop):
            source, turn = self._pick(position - began)
            epoch, place = divmod(self.taken[source] + turn, self.sizes[source])
            block, within = divmod(place, _SHUFFLED_AT_ONCE)
            example = _shuffled_block(block, self.sizes[source], (self.seed, epoch, source))[within]
            draws.append(Draw(epoch, firsts[source] + int(example)))
        return draws

    def taken_before(self, position: int) -> list[int]:
        """Count the examples that each source gives before this position."""

        def shared_out(turns: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [turns]
            middle, lower = (low + high) // 2, self._lower_half(turns, low, high)
            return shared_out(lower, low, middle) + shared_out(turns - lower, middle, high)

        since = shared_out(position - sum(self.taken), 0, len(self.sizes))
        return [before + more for before, more in zip(self.taken, since, strict=True)]

    def state(self) -> dict[str, Any]:
        return {"weights": list(self.weights), "taken": list(self.taken)}

    def resumed(self, saved: Mapping[str, Any], position: int) -> "MixedOrder":
        """Go on from a saved state at `position`. Under new weights, each source goes on from where it stood."""
        earlier = dataclasses.replace(self, weights=saved["weights"], taken=saved["taken"])
        if list(self.weights) == saved["weights"]:
            return earlier
        return dataclasses.replace(self, taken=earlier.taken_before(position))

    def _pick(self, turn: int) -> tuple[int, int]:
        """Halve the sources until one is left. Return it, and how many turns it has had before this one."""
        low, high = 0, len(self.sizes)
        while high - low > 1:
            middle, lower = (low + high) // 2, self._lower_half(turn, low, high)
            if self._lower_half(turn + 1, low, high) > lower:
                high, turn = middle, lower
            else:
                low, turn = middle, turn - lower
        return low, turn

    def _lower_half(self, turns: int, low: int, high: int) -> int:
        """Of the first `turns` of the sources `low` to `high`, count those that go to the lower half of them."""
        sums = self._summed_weights
        half, whole = sums[(low + high) // 2] - sums[low], sums[high] - sums[low]
        return (turns * half + whole // 2) // max(1, whole)

    @functools.cached_property
    def _summed_weights(self) -> list[int]:
        return list(accumulate(self.weights, initial=0))


@functools.lru_cache(maxsize=4096)
def _shuffled_block(block: int, size: int, key: tuple[int, ...]) -> np.ndarray:
    """Permuting one place costs as much as a block, and with many shards an update takes about one of each."""
    start = block * _SHUFFLED_AT_ONCE
    return permute(np.arange(start, min(size, start + _SHUFFLED_AT_ONCE)), size, key)


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Scale weights to whole numbers, so that 0.7 0.3 and 7 3 are the same mixture."""
    return [round(weight / max(weights) * _LARGEST_WEIGHT) for weight in weights]


def source_names(paths: Sequence[Path]) -> list[str]:
    """Name each file by its stem or, where several share one, by its path from the folder that holds them all."""
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    folder = os.path.commonpath([path.parent for path in paths])
    uses = Counter(path.stem for path in paths)
    names = [path.stem if uses[path.stem] == 1 else os.path.relpath(path, folder) for path in paths]
    return names if len(set(names)) == len(names) else [os.path.relpath(path, folder) for path in paths]
