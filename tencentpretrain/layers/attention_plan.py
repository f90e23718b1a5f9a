"""What attention needs to know of a batch; made once, and shared by all layers.

Shapes: b lines in a rectangle, n heads, Q queries, K keys.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.batch import Ints, Layout, Stream
from tencentpretrain.batch.kv_cache import Cache
from tencentpretrain.layers.disentangled import Distances
from tencentpretrain.layers.prefixes import SharedRows
from tencentpretrain.layers.rectangles import EMPTY, Grids, Rectangles, grid_of, group_by_length, pack
from tencentpretrain.layers.sizing import Sizing, pad_rows
from tencentpretrain.layers.tuning import let_vary

PositionBias = Callable[[Tensor], Tensor]
"""See layers/positions.py."""

# What one more rectangle costs, in query-key pairs.
_GROUP_COST = {"cpu": 12_000}
_ACCELERATOR_GROUP_COST = 4_000_000
_NEW_KERNELS_COST = 40_000
_AS_IT_IS = Sizing()


@dataclass(frozen=True)
class AttentionPlan:
    """Lays queries and keys out in rectangles, and says which pairs may meet."""

    queries: Rectangles
    keys: Rectangles
    biases: list[Tensor | None]  # Per rectangle, added to the scaled scores [b, n, Q, K]; -inf hides a key.
    is_plain_causal: bool  # The biases hold the causal mask and nothing else.
    turns: Tensor | None  # Of rotary positions.
    cache: Cache | None
    prefers_cudnn: bool = False
    shared: SharedRows | None = None  # If the states are only the distinct rows.
    distances: Distances | None = None


@dataclass(frozen=True)
class FlatPlan:
    """Gives the bounds of the sequences to a kernel that needs no rectangles."""

    query_offsets: Tensor  # [B + 1]
    key_offsets: Tensor
    longest_query: int  # Or any larger number.
    longest_key: int
    is_causal: bool
    turns: Tensor | None
    shared: SharedRows | None = None


Plan = AttentionPlan | FlatPlan


def plan_attention(
    queries: Stream,
    keys: Stream,
    mask: str,
    by_distance: Sequence[PositionBias] = (),
    turns: Tensor | None = None,
    sizing: Sizing = _AS_IT_IS,
) -> Plan:
    """Plan the attention from `queries` to `keys`, which are one stream in self-attention."""
    cache, is_full = queries.cache, queries.layout.is_full and keys.layout.is_full
    if cache is not None and cache.is_continuing and queries is keys:
        return _plan_next_token(queries, cache, by_distance, turns)
    if turns is not None:
        turns = pad_rows(turns, sizing.rows_for(queries.layout))
    if sizing.is_compiled:
        let_vary(turns, 0)
    prefers_cudnn = sizing.prefers_cudnn and is_full
    if sizing.may_be_flat and not (prefers_cudnn or cache or by_distance or mask == "causal_with_prefix"):
        return _plan_flat(queries.layout, keys.layout, mask, turns, sizing)

    arrangement, shares_lines = _arrange(queries, keys, sizing)
    moves = sizing.is_compiled and not is_full  # Also where rows happen to lie right, or that would be a new graph.
    key_grids, query_grids = [grids.keys for grids in arrangement], [grids.queries for grids in arrangement]
    key_rectangles = query_rectangles = Rectangles(keys.layout, key_grids, sizing.rows_for(keys.layout), moves)
    if queries is not keys:
        query_rectangles = Rectangles(queries.layout, query_grids, sizing.rows_for(queries.layout), moves)
    tells_sequences_apart = shares_lines or moves
    masks = [_visible(mask, grids, queries, keys, tells_sequences_apart) for grids in arrangement]
    biases = _biases(masks, key_rectangles.widths, by_distance, keys.ids.device)
    if sizing.is_compiled:
        query_rectangles.let_vary()
        key_rectangles.let_vary()
        let_vary(biases[0], 0, 2, 3)
    is_plain_causal = mask == "causal" and not by_distance and not tells_sequences_apart
    return AttentionPlan(query_rectangles, key_rectangles, biases, is_plain_causal, turns, cache, prefers_cudnn)


def select_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    """Pick `rows`, or all if None. Unlike x[rows], index_select has a reproducible backward pass on a CPU."""
    return x if rows is None else x.index_select(0, rows)


def _plan_flat(queries: Layout, keys: Layout, mask: str, turns: Tensor | None, sizing: Sizing) -> FlatPlan:
    query_offsets, key_offsets = (layout.tensor(layout.offsets.astype(np.int32)) for layout in (queries, keys))
    longest_query, longest_key = queries.longest, keys.longest
    if sizing.is_compiled:  # These two numbers become part of the graph.
        longest_query, longest_key = (1 << (layout.width - 1).bit_length() for layout in (queries, keys))
        let_vary(query_offsets, 0)
        let_vary(key_offsets, 0)
    return FlatPlan(query_offsets, key_offsets, longest_query, longest_key, mask == "causal", turns)


def _plan_next_token(
    stream: Stream, cache: Cache, by_distance: Sequence[PositionBias], turns: Tensor | None
) -> AttentionPlan:
    """Under any mask, the newest token of a sequence sees all that came before it."""
    distances = torch.arange(cache.width, device=stream.ids.device) - stream.layout.positions[:, None, None]
    bias = torch.where(distances[:, None] > 0, -torch.inf, 0.0)
    bias = functools.reduce(torch.add, (own(distances) for own in by_distance), bias)
    count = stream.layout.tokens
    rectangle = Rectangles(stream.layout, [np.arange(count)[:, None]], count)
    return AttentionPlan(rectangle, rectangle, [bias], False, turns, cache)


def _arrange(queries: Stream, keys: Stream, sizing: Sizing) -> tuple[list[Grids], bool]:
    """Return the rectangles, and whether sequences share their lines."""
    layouts = queries.layout, keys.layout

    def width_of(layout: Layout, members: Ints) -> int:
        return layout.width if layout.is_full else sizing.width_for(int(layout.lengths[members].max()))

    everyone = np.arange(len(keys.layout.lengths))
    groups, cost = [everyone], _GROUP_COST.get(keys.ids.device.type, _ACCELERATOR_GROUP_COST)
    if sizing.builds_kernels and not sizing.is_compiled:
        cost += _NEW_KERNELS_COST
    if queries.cache is None or queries is keys:  # The cache holds the encoder's output as one rectangle.
        groups = group_by_length(queries.layout.lengths, keys.layout.lengths, cost)
    grouped = [Grids(*(grid_of(one, members, width_of(one, members)) for one in layouts)) for members in groups]
    if len(groups) == 1 or not (sizing.is_compiled or sizing.builds_kernels):
        return grouped, False
    packed = pack(*layouts, *(width_of(one, everyone) for one in layouts))
    # A graph has a fixed number of rectangles.
    if sizing.is_compiled or packed.pairs + cost <= sum(grids.pairs + cost for grids in grouped):
        return [packed], True
    return grouped, False


def _visible(mask: str, grids: Grids, queries: Stream, keys: Stream, tells_sequences_apart: bool) -> Tensor | None:
    """Return a mask that broadcasts to [b, n, Q, K], or None if every key is visible."""
    layout, visible = keys.layout, None
    if tells_sequences_apart:
        asking = layout.tensor(_sequences_at(grids.queries, queries.layout))[:, None, :, None]
        asked = layout.tensor(_sequences_at(grids.keys, layout))[:, None, None, :]
        visible = (asking == asked) | (asking == EMPTY)  # An empty query must see something.
    elif mask != "causal" and (grids.keys == EMPTY).any():  # Empty slots come last, out of a causal query's sight.
        visible = layout.tensor(grids.keys != EMPTY)[:, None, None, :]
    if mask == "fully_visible":
        return visible
    width = grids.keys.shape[1]
    allowed = torch.ones(1, 1, width, width, dtype=torch.bool, device=keys.ids.device).tril()
    if mask == "causal_with_prefix":
        allowed = allowed | (keys.segments[layout.tensor(grids.keys)] == 1)[:, None, None, :]
    return allowed if visible is None else visible & allowed


def _sequences_at(grid: Ints, layout: Layout) -> Ints:
    """Return the number of the sequence at each slot, or EMPTY."""
    return np.where(grid == EMPTY, EMPTY, np.searchsorted(layout.offsets, grid, side="right") - 1)


def _biases(
    masks: list[Tensor | None], widths: list[int], by_distance: Sequence[PositionBias], device: torch.device
) -> list[Tensor | None]:
    biases = [None if visible is None else torch.where(visible, 0.0, -torch.inf) for visible in masks]
    if not by_distance:
        return biases
    positions = torch.arange(max(widths), device=device)
    distances = (positions - positions[:, None])[None]
    of_widest = functools.reduce(torch.add, (bias(distances) for bias in by_distance)).contiguous()
    own = [of_widest[:, :, :width, :width] for width in widths]
    return [one.clone() if bias is None else one + bias for one, bias in zip(own, biases, strict=True)]
