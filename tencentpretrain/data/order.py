"""Which examples an update sees: a pure function of the seed and the update's number.

So resuming needs no replay, and no list of indices is ever held, whatever the size of the dataset.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.batch import Ints

_ROUNDS = 8


class Draw(NamedTuple):
    """Names an example and the epoch in which it is drawn."""

    epoch: int
    example: int


@dataclass(frozen=True)
class Order:
    """Shuffles the examples anew in every epoch, and cuts them into updates."""

    examples_num: int
    global_batch: int
    seed: int
    whole_epochs: bool = False
    """Whether an epoch ends on a short batch. Otherwise batches run on into the next epoch."""

    @property
    def updates_per_epoch(self) -> int:
        """Count the updates that see every example once."""
        return ceil_div(self.examples_num, self.global_batch)

    def draws(self, update: int) -> list[Draw]:
        """Return the examples of an update, for all ranks together."""
        start = update * self.global_batch
        stop = start + self.global_batch
        if self.whole_epochs:
            epoch, batch = divmod(update, self.updates_per_epoch)
            start = epoch * self.examples_num + batch * self.global_batch
            stop = min(start + self.global_batch, (epoch + 1) * self.examples_num)
        return self.between(start, stop)

    def between(self, start: int, stop: int) -> list[Draw]:
        """Return the examples at these positions of the run."""
        epochs, places = np.divmod(np.arange(start, stop), self.examples_num)
        return [
            Draw(epoch, example)
            for epoch in np.unique(epochs).tolist()
            for example in permute(places[epochs == epoch], self.examples_num, (self.seed, epoch)).tolist()
        ]

    def state(self) -> dict[str, Any]:
        """Return what a resumed run cannot work out from its settings."""
        return {}


def permute(places: Ints, size: int, key: tuple[int, ...]) -> Ints:
    """Return where a keyed permutation of range(size) sends `places`.

    A Feistel network permutes the next power of four; values that fall outside go through it again.
    """
    half_bits = np.uint64(max(2, ceil_div((size - 1).bit_length(), 2)))
    low = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = np.random.SeedSequence(key).generate_state(_ROUNDS, np.uint64)
    values = places.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half_bits, values[outside] & low
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half_bits))
        values[outside] = left << half_bits | right
        outside = values >= size
    return values.astype(np.int64)
