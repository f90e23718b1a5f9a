"""Masked language modelling on single lines, as in RoBERTa."""

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.objectives.pieces import PieceDataset, PieceLoader


class MlmDataset(PieceDataset):
    """Stores pieces unmasked, so that every epoch can mask them anew."""

    special_tokens = ("cls", "sep", "mask")
    settings = (*PieceDataset.settings, *MASKING_SETTINGS)


class MlmDataLoader(PieceLoader):
    """Masks each piece as it is served."""

    record_shapes = ("XYL", "XL")

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return self.from_masked(*self.mask(items[0], rng))

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        (length,) = record[-1]
        return self.from_masked(*self.mask_record(record, length, rng))

    def from_masked(self, ids: Ints, originals: Answers) -> Example:
        """Make an example from a row and the ids that were chosen to be hidden in it."""
        return Example({"src": Text(ids)}, {"mlm": originals})


class MlmTrainer(PretrainTrainer):
    """Trains the masked-token head alone."""

    targets = ("mlm",)
    log_fields = (("acc", "acc:"),)
    perplexity_of = ("loss",)
