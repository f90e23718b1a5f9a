"""One vector per sequence. States are weighted by their segment number, as trained pair classifiers expect."""

import torch
from torch import Tensor

from tencentpretrain.batch import Stream
from tencentpretrain.layers.attention_plan import select_rows


def pooled_rows(stream: Stream, pooling: str) -> Tensor | None:
    """Return the rows that `pool` reads, or None for all."""
    offsets = stream.layout.offsets
    if pooling == "first":
        return stream.layout.tensor(offsets[:-1])
    return stream.layout.tensor(offsets[1:] - 1) if pooling == "last" else None


def pool(hidden: Tensor, stream: Stream, pooling: str, unweighted: bool = False) -> Tensor:
    """Reduce the states [pooled_rows, H] to [B, H]."""
    if pooling == "max":
        return stream.layout.pad(hidden, -torch.inf).amax(1)
    weights = select_rows(stream.segments, pooled_rows(stream, pooling))[:, None].clamp(max=1 if unweighted else 2)
    if pooling == "mean":
        return stream.layout.pad(hidden * weights).sum(1) / stream.layout.pad(weights).sum(1)
    return hidden * weights
