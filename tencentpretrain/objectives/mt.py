"""Translation, and what all encoder-decoder objectives share."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import PAIRS
from tencentpretrain.data.example import Example, seq2seq_example
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, PretrainTrainer, Recipe
from tencentpretrain.tokenizers import Tokenizer


class MtDataset(DatasetBuilder):
    """Stores a source and its target, each in its own vocabulary and cut to its own length."""

    format = PAIRS
    settings = ("tgt_seq_length",)
    has_target_tokenizer = True

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        super().check(recipe)
        for role in cls.special_tokens:
            recipe.tgt_tokenizer.special(role)

    def tokenizer_of(self, column: str) -> Tokenizer:
        return self.recipe.tgt_tokenizer if column == "target" else self.recipe.tokenizer

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        special = self.recipe.tgt_tokenizer.special
        for line in lines:
            source = [*self.opening, *line.ids["source"], self.sep]
            target = [*self.decoder_opening, *line.ids["target"], special("sep")]
            kept = [source[: self.config.seq_length], target[: self.config.tgt_seq_length + 1]]
            self.tally.truncated += kept != [source, target]
            yield kept


class MtDataLoader(CorpusLoader):
    """Serves sources and targets as they were stored."""

    record_shapes = ("XXL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return seq2seq_example(*items)

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        return seq2seq_example(self.record_ids(record[0]), self.record_ids(record[1]))


class Seq2seqTrainer(PretrainTrainer):
    """Trains a decoder to write the target of the encoder's source."""

    targets = ("lm",)
    needs_decoder = True
    perplexity_of = ("loss",)
