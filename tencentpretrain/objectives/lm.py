"""Next-token prediction, as in GPT."""

import dataclasses

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import LINES
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.objectives.pieces import PieceDataset, PieceLoader


def next_token_example(ids: Ints, first_segment: int | None = None, first_label: int = 0) -> Example:
    """Make each id but the last predict the next. Unlike the original, nothing is asked to predict PAD."""
    # A lone id predicts nothing, but a sequence cannot be empty.
    text = Text(ids[: max(1, len(ids) - 1)], first_segment)
    return Example({"src": text}, {"lm": Answers.from_position(first_label, ids[first_label + 1 :])})


class LmDataset(PieceDataset):
    """Stores pieces with one id more than a row, since the last is only a label."""

    surplus = 1


class LlmPretrainDataset(LmDataset):
    """Stores the same pieces as `lm`, but reads only JSON Lines."""

    format = dataclasses.replace(LINES, description="JSON Lines with a text key", json_only=True)


class LmDataLoader(PieceLoader):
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
