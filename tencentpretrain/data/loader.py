"""What the Trainer asks of data."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from tencentpretrain.batch import Batch
from tencentpretrain.data.example import Drawn, Example, collate, draw, in_groups
from tencentpretrain.data.order import Draw, Order
from tencentpretrain.runtime import distributed

# The same for every run, so that validation losses compare across steps and seeds.
_HELD_OUT_SEED = 0


class DataLoader(ABC):
    """Has no position and no random state: any batch can be asked for at any time, in any process."""

    compares_examples: ClassVar[bool] = False
    """Whether a batch's examples are each other's negatives. Neighbours are alike, so validation mixes them."""

    reads_media: bool = False
    """Whether examples are slow enough to make that workers should make them ahead."""

    sources: Mapping[str, "DataLoader"] = {}
    """The parts of a mixture by name, which are scored one by one."""

    def __init__(self, seq_length: int) -> None:
        self.seq_length = seq_length

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, rng: np.random.Generator) -> Example:
        """Make one example. All chance must come from `rng`, which is keyed by the seed, the epoch and the index."""

    def label_bytes(self) -> int | None:
        """Count the bytes of text that the labels of all examples stand for, if they are its next tokens."""
        return None

    def batch(self, draws: Sequence[Draw], seed: int) -> Batch:
        """Make the drawn examples and join them into a batch."""
        return collate([self._drawn(one, seed) for one in draws], self.seq_length)

    def finish(self, batch: Batch) -> Batch:
        """Do whatever is better done once the batch is on its device."""
        return batch

    def tokens_of(self, one: Draw, seed: int) -> int:
        """Count the tokens in all streams of a drawn example."""
        return self._drawn(one, seed).tokens

    def _drawn(self, one: Draw, seed: int) -> Example:
        return self.example(one.example, np.random.default_rng((seed, *one)))

    def own_batches(self, draws: Sequence[Draw], batch_size: int, seed: int) -> Iterator[Batch]:
        """Cut the draws into batches, and return this rank's share of them."""
        return self.dealt_batches(list(in_groups(draws, batch_size)), seed)

    def dealt_batches(self, deal: Sequence[Sequence[Draw]], seed: int) -> Iterator[Batch]:
        """Yield this rank's batches. The ranks take one each in turn, and fillers give all the same number."""
        for turn in in_groups(deal, distributed.data_size()):
            if distributed.data_rank() < len(turn):
                yield self.batch(turn[distributed.data_rank()], seed)
            else:
                yield dataclasses.replace(self.batch(deal[0][:1], seed), is_filler=True)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Return this rank's share of every example once, for validation."""
        draws = [Draw(0, index) for index in range(len(self))]
        if self.compares_examples:
            draws = Order(len(self), len(self), _HELD_OUT_SEED).draws(0)
        return self.own_batches(draws, batch_size, _HELD_OUT_SEED)


class ListLoader(DataLoader):
    """Serves examples that are held in memory. Only training draws them at random."""

    def __init__(self, examples: Sequence[Drawn], seq_length: int, training: bool, reads_media: bool) -> None:
        super().__init__(seq_length)
        self.examples, self.training, self.reads_media = examples, training, reads_media

    def __len__(self) -> int:
        return len(self.examples)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        return draw(self.examples[index], rng if self.training else None)
