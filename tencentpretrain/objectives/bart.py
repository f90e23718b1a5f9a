"""BART's denoising: restore a passage whose sentences are shuffled and whose masked runs are one MASK each."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import DOCUMENTS
from tencentpretrain.data.example import Example, join, seq2seq_example
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line


class BartDataset(DatasetBuilder):
    """Stores runs of whole sentences that fit a row."""

    format = DOCUMENTS
    special_tokens = ("cls", "sep", "mask")
    settings = MASKING_SETTINGS

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        room = self.config.seq_length - 2
        group: Items = []
        for sentence in (line.ids["text"] for line in lines):
            if len(sentence) > room:
                self.tally.dropped += 1
                continue
            if group and sum(map(len, group)) + len(sentence) >= room:
                yield group
                group = []
            group.append(sentence)
        if group:
            yield group


class BartDataLoader(CorpusLoader):
    """Shuffles and masks the sentences for the encoder, and leaves them whole for the decoder."""

    record_shapes = ("XXL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        shuffled = [items[index] for index in rng.permutation(len(items))]
        source, target = join(self.opening, *shuffled, self.sep), join(self.decoder_opening, *items, self.sep)
        return self._example(source, target, rng)

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        return self._example(self.record_ids(record[0]), self.record_ids(record[1]), rng)

    def _example(self, source: Ints, target: Ints, rng: np.random.Generator) -> Example:
        noised, _ = self.mask(source, rng)
        is_mask = noised == self.recipe.tokenizer.special("mask")
        return seq2seq_example(np.delete(noised, 1 + np.flatnonzero(is_mask[1:] & is_mask[:-1])), target)
