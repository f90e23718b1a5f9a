"""Shared by the objectives that mask tokens."""

import functools

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import Masker
from tencentpretrain.objectives.base import CorpusLoader


class MaskingLoader(CorpusLoader):
    @functools.cached_property
    def mask(self) -> Masker:
        return Masker(self.config, self.recipe.tokenizer)

    def mask_record(self, record: Record, length: int, rng: np.random.Generator) -> tuple[Ints, Answers]:
        """Masks that the original stored with a record are used as they are."""
        is_static = len(record) == max(map(len, self.record_shapes))
        if not is_static and length != len(record[0][0]):
            raise ValueError("the lengths do not add up")
        ids = self.record_ids(record[0], length)
        if not is_static:
            return self.mask(ids, rng)
        stored = np.array([pair for pair in record[1] if pair[0] < length], dtype=np.int64).reshape(-1, 2)
        return ids, Answers(stored[:, 0], stored[:, 1])
