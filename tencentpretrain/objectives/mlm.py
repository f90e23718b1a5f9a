"""Masked language modelling on single lines, as in RoBERTa."""

from typing import ClassVar

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.objectives.masked import MaskingLoader
from tencentpretrain.objectives.pieces import PieceDataset, PieceLoader


class MlmDataset(PieceDataset):
    special_tokens: ClassVar[tuple[str, ...]] = ("cls", "sep", "mask")
    settings: ClassVar[tuple[str, ...]] = (*PieceDataset.settings, *MASKING_SETTINGS)


class MlmDataLoader(PieceLoader, MaskingLoader):
    record_shapes = ("XYL", "XL")

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return self.from_masked(*self.mask(items[0], rng))

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        (length,) = record[-1]
        return self.from_masked(*self.mask_record(record, length, rng))

    def from_masked(self, ids: Ints, originals: Answers) -> Example:
        return Example({"src": Text(ids)}, {"mlm": originals})


class MlmTrainer(PretrainTrainer):
    targets = ("mlm",)
    log_fields = (("acc", "acc:"),)
    perplexity_of = ("loss",)
