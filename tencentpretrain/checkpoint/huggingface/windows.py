"""Their `layer_types`, which say which layers see only nearby tokens, as our settings."""

from collections.abc import Sequence
from typing import Any

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layer_types(types: Sequence[str]) -> dict[str, Any]:
    """Return `global_attention_every` if the global layers are 0, N, 2N and so on, and else the local layers."""
    if others := set(types) - {FULL, SLIDING}:
        raise InputError(f"layer_types cannot be imported with {min(others)!r}")
    local = [number for number, kind in enumerate(types) if kind == SLIDING]
    every = [*types, FULL].index(FULL, 1)
    if local == [number for number in range(len(types)) if number % every]:
        return {"global_attention_every": every}
    return {"local_attention_layers": tuple(local)}


def write_layer_types(ours: ModelConfig) -> list[str]:
    """Return their name for the attention of each of our layers."""
    return [SLIDING if number in ours.local_layers else FULL for number in range(ours.require("layers_num"))]


def read_window(types: Sequence[str], window: int | None, mask: str) -> dict[str, Any]:
    """Return our settings for a decoder-only model's `sliding_window` in these layers."""
    layers = read_layer_types(types)
    if SLIDING not in types:
        return {}
    if window is None or window < 1:
        raise InputError("layer_types that slide need a positive sliding_window, and in a Qwen use_sliding_window")
    return layers | {"local_attention_window": window - _window_offset(mask)}


def write_window(ours: ModelConfig) -> int | None:
    """Return their `sliding_window`, if any layer is local."""
    return ours.require("local_attention_window") + _window_offset(ours.mask) if ours.local_layers else None


def _window_offset(mask: str) -> int:
    """Return their sliding_window less our window: reading left to right, theirs counts the token itself."""
    return 1 if mask == "causal" else 0
