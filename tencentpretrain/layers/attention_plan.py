"""How a flat stream is cut into rectangles for attention; made once per batch and shared by all layers.

One rectangle for the whole batch wastes work on padding, and one per sequence wastes it on kernel launches.
So sequences of like length form a few groups. Shapes: b sequences in a group, n heads, Q queries, K keys.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.batch import Ints, Layout, Stream
from tencentpretrain.cache import Cache

PositionBias = Callable[[Tensor], Tensor]
"""See layers/positions.py."""

# What one more group costs, in query-key pairs.
_GROUP_COST = {"cpu": 12_000}
_ACCELERATOR_GROUP_COST = 4_000_000


class Rectangles:
    """Moves rows between [T, ...] and one [b, width, ...] per group."""

    def __init__(self, layout: Layout, groups: list[Ints]) -> None:
        lengths = [layout.lengths[members, None] for members in groups]
        self.shapes = [(len(length), int(length.max())) for length in lengths]
        self.is_real = [np.arange(width) < length for (_, width), length in zip(self.shapes, lengths, strict=True)]
        # A padding slot repeats its sequence's first row: it is masked as a key and discarded as a query.
        rows = np.concatenate(
            [
                (layout.offsets[members, None] + np.arange(real.shape[1]) * real).ravel()
                for members, real in zip(groups, self.is_real, strict=True)
            ]
        )
        real_slots = np.flatnonzero(np.concatenate([real.ravel() for real in self.is_real]))
        in_place = np.array_equal(rows, np.arange(layout.tokens))
        self._rows = None if in_place else layout.tensor(rows)
        self._slots = None if in_place else layout.tensor(real_slots[np.argsort(rows[real_slots])])

    def split(self, flat: Tensor) -> list[Tensor]:
        slots = select_rows(flat, self._rows)
        parts = slots.split([count * width for count, width in self.shapes]) if len(self.shapes) > 1 else [slots]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, rectangles: list[Tensor]) -> Tensor:
        parts = [rectangle.flatten(0, 1) for rectangle in rectangles]
        return select_rows(torch.cat(parts) if len(parts) > 1 else parts[0], self._slots)


@dataclass(frozen=True)
class AttentionPlan:
    queries: Rectangles
    keys: Rectangles
    biases: list[Tensor | None]  # Per group, added to the scaled scores [b, n, Q, K]; -inf hides a key.
    is_plain_causal: bool  # The biases hold the causal mask and nothing else.
    turns: Tensor | None  # Of rotary positions.
    cache: Cache | None


@dataclass(frozen=True)
class FlatPlan:
    """For a kernel that needs no rectangles."""

    query_offsets: Tensor  # [B + 1]
    key_offsets: Tensor
    longest_query: int
    longest_key: int
    is_causal: bool
    turns: Tensor | None


Plan = AttentionPlan | FlatPlan


def plan_attention(
    queries: Stream,
    keys: Stream,
    mask: str,
    by_distance: Sequence[PositionBias] = (),
    turns: Tensor | None = None,
    may_be_flat: bool = False,
) -> Plan:
    device, cache = keys.ids.device, queries.cache
    if may_be_flat and cache is None and not by_distance and mask != "causal_with_prefix":
        layouts = queries.layout, keys.layout
        offsets = [layout.tensor(layout.offsets.astype(np.int32)) for layout in layouts]
        return FlatPlan(offsets[0], offsets[1], layouts[0].longest, layouts[1].longest, mask == "causal", turns)
    if cache is not None and cache.is_continuing and queries is keys:
        return _plan_next_token(queries, cache, by_distance, turns)
    groups = [np.arange(len(keys.layout.lengths))]  # The cache holds the encoder's output as one rectangle.
    if cache is None or queries is keys:
        group_cost = _GROUP_COST.get(device.type, _ACCELERATOR_GROUP_COST)
        groups = group_by_length(queries.layout.lengths, keys.layout.lengths, group_cost)
    key_rectangles = Rectangles(keys.layout, groups)
    query_rectangles = key_rectangles if queries is keys else Rectangles(queries.layout, groups)
    position_bias = None
    if by_distance:
        positions = torch.arange(keys.layout.longest, device=device)
        distances = (positions - positions[:, None])[None]
        position_bias = functools.reduce(torch.add, (bias(distances) for bias in by_distance))
    biases = []
    for is_real, segments in zip(key_rectangles.is_real, key_rectangles.split(keys.segments), strict=True):
        width = is_real.shape[1]
        visible = _visible(mask, None if is_real.all() else keys.layout.tensor(is_real), segments)
        bias = None if visible is None else torch.where(visible, 0.0, -torch.inf)
        if position_bias is not None:
            own = position_bias[:, :, :width, :width]
            bias = own if bias is None else own + bias
        biases.append(bias)
    return AttentionPlan(query_rectangles, key_rectangles, biases, mask == "causal" and not by_distance, turns, cache)


def _plan_next_token(
    stream: Stream, cache: Cache, by_distance: Sequence[PositionBias], turns: Tensor | None
) -> AttentionPlan:
    """Under any mask, the newest token of a sequence sees all that came before it."""
    distances = torch.arange(cache.width, device=stream.ids.device) - stream.layout.positions[:, None, None]
    bias = torch.where(distances[:, None] > 0, -torch.inf, 0.0)
    bias = functools.reduce(torch.add, (own(distances) for own in by_distance), bias)
    rectangle = Rectangles(stream.layout, [np.arange(stream.layout.tokens)])
    return AttentionPlan(rectangle, rectangle, [bias], False, turns, cache)


def group_by_length(query_lengths: Ints, key_lengths: Ints, group_cost: int) -> list[Ints]:
    """Split the sequences, longest first, wherever that saves more padding than a group costs."""

    def split(members: Ints) -> list[Ints]:
        if len(members) == 1:
            return [members]
        head = area_of_prefixes(members)
        tail = area_of_prefixes(members[::-1])[::-1]
        areas = head[:-1] + tail[1:]
        cut = int(areas.argmin()) + 1
        if head[-1] - areas[cut - 1] <= group_cost:
            return [np.sort(members)]
        return split(members[:cut]) + split(members[cut:])

    def area_of_prefixes(members: Ints) -> Ints:
        widest = np.maximum.accumulate
        return np.arange(1, len(members) + 1) * widest(query_lengths[members]) * widest(key_lengths[members])

    return split(np.argsort(-query_lengths * key_lengths, kind="stable"))


def select_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    """None stands for every row. Unlike x[rows], index_select has a reproducible backward pass on a CPU."""
    return x if rows is None else x.index_select(0, rows)


def _visible(mask: str, is_real: Tensor | None, segments: Tensor) -> Tensor | None:
    """Broadcastable to [b, n, Q, K], or None if every key is visible."""
    real_keys = None if is_real is None else is_real[:, None, None, :]
    if mask == "fully_visible":
        return real_keys
    width = segments.shape[1]
    earlier = torch.ones(1, 1, width, width, dtype=torch.bool, device=segments.device).tril()
    if mask == "causal":
        return earlier  # Padding comes last, so no real query can see it.
    visible = earlier | (segments == 1)[:, None, None, :]
    return visible if real_keys is None else visible & real_keys
