"""What the Trainer asks of data."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from tencentpretrain import distributed
from tencentpretrain.batch import Batch
from tencentpretrain.data.example import Example, collate
from tencentpretrain.data.order import Draw

# The same for every run, so that validation losses compare across steps and seeds.
_HELD_OUT_SEED = 0


class DataLoader(ABC):
    """Has no position and no random state: any batch can be asked for at any time, in any process."""

    def __init__(self, seq_length: int) -> None:
        self.seq_length = seq_length

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, rng: np.random.Generator) -> Example:
        """All chance must come from `rng`, which is keyed by the seed, the epoch and the index."""

    def batch(self, draws: Sequence[Draw], seed: int) -> Batch:
        examples = [self.example(draw.example, np.random.default_rng((seed, *draw))) for draw in draws]
        return collate(examples, self.seq_length)

    def own_batches(self, draws: Sequence[Draw], batch_size: int, seed: int) -> Iterator[Batch]:
        """Deal the draws out to the ranks, a batch each in turn. All ranks get the same number of batches."""
        for start in range(0, len(draws), batch_size * distributed.size()):
            start += batch_size * distributed.rank()
            own = draws[start : start + batch_size]
            yield self.batch(own, seed) if own else dataclasses.replace(self.batch(draws[:1], seed), is_filler=True)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """This rank's share of every example once, for validation."""
        return self.own_batches([Draw(0, index) for index in range(len(self))], batch_size, _HELD_OUT_SEED)


class ListLoader(DataLoader):
    def __init__(self, examples: Sequence[Example], seq_length: int) -> None:
        super().__init__(seq_length)
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        return self.examples[index]
