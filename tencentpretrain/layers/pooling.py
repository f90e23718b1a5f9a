"""One vector per sequence. States are weighted by their segment number, as trained pair classifiers expect."""

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.batch import Ints, Stream
from tencentpretrain.layers.attention_plan import select_rows


def pooled_rows(stream: Stream, pooling: str) -> Tensor | None:
    """Return the rows that `pool` reads, or None for all."""
    offsets = stream.layout.offsets
    if pooling == "first":
        return stream.layout.tensor(offsets[:-1] if stream.unpooled is None else offsets[:-1] + stream.unpooled)
    return stream.layout.tensor(offsets[1:] - 1) if pooling == "last" else None


def pool(hidden: Tensor, stream: Stream, pooling: str, unweighted: bool = False) -> Tensor:
    """Reduce the states [pooled_rows, H] to [B, H]."""
    if pooling == "max":
        if stream.unpooled is not None:
            hidden = hidden.masked_fill(_is_prompt(stream, stream.unpooled), -torch.inf)
        return stream.layout.pad(hidden, -torch.inf).amax(1)
    weights = select_rows(stream.segments, pooled_rows(stream, pooling))[:, None].clamp(max=1 if unweighted else 2)
    if pooling == "mean":
        if stream.unpooled is not None:
            weights = weights.masked_fill(_is_prompt(stream, stream.unpooled), 0)
        return stream.layout.pad(hidden * weights).sum(1) / stream.layout.pad(weights).sum(1)
    return hidden * weights


def first_and_mean(hidden: Tensor, stream: Stream) -> Tensor:
    """Join each sequence's first state to the mean of its others, from [T, H] to [B, 2H]."""
    padded, others = stream.layout.pad(hidden), stream.layout.tensor(np.maximum(1, stream.layout.lengths - 1))
    return torch.cat([padded[:, 0], padded[:, 1:].sum(1) / others[:, None]], dim=1)


def _is_prompt(stream: Stream, unpooled: Ints) -> Tensor:
    """Return [T, 1], which is true at the first `unpooled` rows of each sequence."""
    layout = stream.layout
    first_pooled = np.repeat(layout.offsets[:-1] + unpooled, layout.lengths)
    return layout.tensor(np.arange(len(first_pooled)) - first_pooled)[:, None] < 0
