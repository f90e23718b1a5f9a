"""What the Trainer asks of data."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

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

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every example once, for validation."""
        for start in range(0, len(self), batch_size):
            indices = range(start, min(start + batch_size, len(self)))
            yield self.batch([Draw(0, index) for index in indices], _HELD_OUT_SEED)


class ListLoader(DataLoader):
    def __init__(self, examples: Sequence[Example], seq_length: int) -> None:
        super().__init__(seq_length)
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def example(self, index: int, rng: np.random.Generator) -> Example:
        return self.examples[index]
