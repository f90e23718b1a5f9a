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
    """Each id but the last is input, and predicts the next. Unlike the original, nothing is asked to predict PAD."""
    # A lone id predicts nothing, but a sequence cannot be empty.
    text = Text(ids[: max(1, len(ids) - 1)], first_segment)
    return Example({"src": text}, {"lm": Answers.from_position(first_label, ids[first_label + 1 :])})


class LmDataset(PieceDataset):
    surplus = 1


class LlmPretrainDataset(LmDataset):
    format = dataclasses.replace(LINES, description="JSON Lines with a text key", json_only=True)


class LmDataLoader(PieceLoader):
    record_shapes = ("XL",)
    record_surplus = 1

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return next_token_example(items[0])

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        row, (_length,) = record
        return next_token_example(self.record_ids(row))


class LmTrainer(PretrainTrainer):
    targets = ("lm",)
    sights = ("causal",)
    perplexity_of = ("loss",)
