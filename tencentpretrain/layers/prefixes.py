"""Sequences that begin alike, such as two answers to one prompt, have the same states there under a causal mask.

So those rows travel through the layers once, and are repeated only inside attention.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tencentpretrain.batch import Ints, Layout
from tencentpretrain.layers.sizing import Sizing, pad_rows


class SharedRows(NamedTuple):
    """Leads from all rows of a stream to its distinct ones, and back. Both lists are padded as the sizing asks."""

    distinct: Tensor
    """Where each distinct row first stands in the stream."""
    origins: Tensor
    """Which distinct row each row of the stream is."""

    @classmethod
    def of(cls, layout: Layout, repeated: Ints, sizing: Sizing) -> "SharedRows":
        """`repeated` says how many rows at the start of each sequence are those of the sequence before it."""
        firsts = np.arange(layout.tokens)
        for number in np.flatnonzero(repeated):
            before, start, count = layout.offsets[number - 1], layout.offsets[number], repeated[number]
            firsts[start : start + count] = firsts[before : before + count]
        distinct, origins = np.unique(firsts, return_inverse=True)
        return cls(
            pad_rows(layout.tensor(distinct), sizing.size_for(len(distinct))),
            pad_rows(layout.tensor(origins), sizing.rows_for(layout)),
        )
