"""Next-token prediction, as in GPT."""

import dataclasses

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import LINES
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import CorpusLoader, PretrainTrainer
from tencentpretrain.objectives.pieces import PieceDataset, PieceLoader
from tencentpretrain.tokenizers.byte_counts import byte_counts


def next_token_example(ids: Ints, first_segment: int | None = None, first_label: int = 0) -> Example:
    """Make each id but the last predict the next. Unlike the original, nothing is asked to predict PAD."""
    # A lone id predicts nothing, but a sequence cannot be empty.
    text = Text(ids[: max(1, len(ids) - 1)], first_segment)
    return Example({"src": text}, {"lm": Answers.from_position(first_label, ids[first_label + 1 :])})


class NextTokenLoader(CorpusLoader):
    """Serves what `next_token_example` makes of text, and so can tell how many bytes are predicted."""

    _label_bytes: int | None = None

    def label_bytes(self) -> int | None:
        if self._label_bytes is None and (counts := byte_counts(self.recipe.tokenizer)):
            self._label_bytes, rng = 0, np.random.default_rng(0)
            for index in range(len(self)):
                example = self.example(index, rng)
                ids, labels = np.concatenate([text.ids for text in example.texts("src")]), example.labels["lm"]
                self._label_bytes += counts.total(labels.values, ids[labels.positions])
        return self._label_bytes


class LmDataset(PieceDataset):
    """Stores pieces with one id more than a row, since the last is only a label."""

    surplus = 1


class LlmPretrainDataset(LmDataset):
    """Stores the same pieces as `lm`, but reads only JSON Lines."""

    format = dataclasses.replace(LINES, description="JSON Lines with a text key", json_only=True)


class LmDataLoader(PieceLoader, NextTokenLoader):
    """Labels each token of a piece with the one after it."""

    record_shapes = ("XL",)
    record_surplus = 1

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return next_token_example(items[0])

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        row, (_length,) = record
        return next_token_example(self.record_ids(row))


class LmTrainer(PretrainTrainer):
    """Trains a causal encoder to predict the next token."""

    targets = ("lm",)
    sights = ("causal",)
    perplexity_of = ("loss",)
