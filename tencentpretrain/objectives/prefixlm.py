"""A language model that reads a source whole and then predicts its target, as in UniLM."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import PAIRS
from tencentpretrain.data.example import Example, join
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import DatasetBuilder, Items, Line, PretrainTrainer
from tencentpretrain.objectives.lm import NextTokenLoader, next_token_example


class PrefixlmDataset(DatasetBuilder):
    """Stores a source and as much of its target as fits, and drops sources that leave no room."""

    format = PAIRS

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            prefix = [*self.opening, *line.ids["source"], self.sep]
            if len(prefix) >= self.config.seq_length:
                self.tally.dropped += 1
            else:
                yield [prefix, self.cut([*line.ids["target"], self.sep], self.config.seq_length + 1 - len(prefix))]


class PrefixlmDataLoader(NextTokenLoader):
    """Joins source and target in one row, and labels only the target."""

    record_shapes = ("XLL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        prefix, target = items
        return next_token_example(join(prefix, target), len(prefix), first_label=len(prefix) - 1)

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        row, next_ids, (prefix_length, length) = record
        ids = self.record_ids(row, length)
        target = ids[prefix_length:]
        if ids[-1] != self.sep:  # The row was cut, and only the labels hold the id after it.
            target = join(target, next_ids[length - 1])
        if not 0 < prefix_length < length or target.max() >= len(self.recipe.tokenizer):
            raise ValueError("not a prefix and its target")
        return self.from_items([ids[:prefix_length], target], rng)


class PrefixlmTrainer(PretrainTrainer):
    """Trains a language model on what follows a prefix."""

    targets = ("lm",)
    sights = ("causal_with_prefix", "causal")
    log_fields = (("acc", "acc:"),)
    perplexity_of = ("loss",)
