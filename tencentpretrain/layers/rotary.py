"""Rotary positions, and the ways in which published models stretch them to longer texts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.errors import InputError
from tencentpretrain.registry import Registry

Scaling = Mapping[str, Any]
Stretch = Callable[[Tensor, float, Scaling], tuple[Tensor, float]]
"""From the plain frequencies and their base to new frequencies, and a gain on queries and keys."""


class Rotary:
    """Holds the frequency at which each pair of a head's features turns with the position."""

    def __init__(self, head_size: int, base: float, scaling: Scaling | None) -> None:
        if head_size % 2:
            raise InputError(f"rotary_position_embedding needs an even head size, not {head_size}")
        plain = 1 / base ** (torch.arange(0, head_size, 2, device="cpu", dtype=torch.float32) / head_size)
        try:
            stretched = _str2stretch[scaling["rope_type"]](plain, base, scaling) if scaling else (plain, 1.0)
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"rotary_scaling {scaling} lacks a key or has a wrong value: {error}") from error
        self.frequencies, self._gain = stretched

    def turns(self, positions: Tensor) -> Tensor:
        """Return the cosine and the sine for each pair at the positions [T], as [T, 1, d / 2, 2]."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, None, None] * self.frequencies
        return torch.view_as_real(torch.polar(torch.full_like(angles, self._gain), angles))


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn each adjacent pair of [T, n, d], which is Meta's layout and not Hugging Face's."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # The compiler has no complex numbers.
        (first, second), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(heads.dtype)


def _linear(frequencies: Tensor, base: float, scaling: Scaling) -> tuple[Tensor, float]:
    return frequencies / scaling["factor"], 1.0


def _llama3(frequencies: Tensor, base: float, scaling: Scaling) -> tuple[Tensor, float]:
    """Pairs that turn many times within the trained length stay; those that hardly turn are slowed."""
    turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
    few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return (frequencies / scaling["factor"]).lerp(frequencies, ((turns - few) / (many - few)).clamp(0, 1)), 1.0


def _yarn(frequencies: Tensor, base: float, scaling: Scaling) -> tuple[Tensor, float]:
    """Blend as `_llama3` does, but linearly in the pair's number: YaRN (Peng et al. 2023)."""
    pairs, factor = len(frequencies), scaling["factor"]
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        raise InputError("rotary_scaling with mscale is not supported")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(scaling["original_max_position_embeddings"] / (2 * math.pi * times), base)

    first, last = pair_that_turns(scaling.get("beta_fast") or 32), pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (torch.arange(pairs, device="cpu", dtype=torch.float32) - first) / (last - first or 1e-3)
    gain = scaling.get("attention_factor") or 1 + 0.1 * math.log(max(1, factor))
    return frequencies.lerp(frequencies / factor, slowed.clamp(0, 1)), gain


_str2stretch: Registry[Stretch] = Registry("rope_type", {"linear": _linear, "llama3": _llama3, "yarn": _yarn})
