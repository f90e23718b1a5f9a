"""How their tensors and the names of their activations relate to ours, in both directions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of

_SAME_NAMES = {name: name for name in ("gelu", "relu", "silu", "linear", "quick_gelu", "tanh")}
_ACTIVATIONS = _SAME_NAMES | {"gelu_new": "gelu_fast", "relu2": "relu_squared"}
_OTHER_SPELLINGS = {"gelu_fast": "gelu_fast", "gelu_pytorch_tanh": "gelu_fast", "gelu_python": "gelu", "swish": "silu"}


class Codec(NamedTuple):
    """A codec turns one tensor of theirs into one or several of ours, and back."""

    read: Callable[[Tensor, ModelConfig], list[Tensor]]
    write: Callable[[list[Tensor], ModelConfig], Tensor]


def stacked(count: int) -> Codec:
    """Return the codec of a tensor that holds `count` of ours, one below the other."""
    return Codec(lambda tensor, _: list(tensor.chunk(count)), lambda parts, _: torch.cat(parts))


def transposed(count: int = 1) -> Codec:
    """Return the codec of a matrix that is stored as [in, out] and holds `count` of ours side by side."""
    return Codec(lambda tensor, _: list(tensor.t().chunk(count)), lambda parts, _: torch.cat(parts).t())


def half_split(count: int = 1) -> Codec:
    """Return the codec of rotary projections, whose pairs are rows j and j + d/2 of their head and adjacent in ours.

    The tensor holds `count` of ours. A third one is the values, which keep their order.
    """

    def regroup(parts: list[Tensor], config: ModelConfig, to_adjacent: bool) -> list[Tensor]:
        half = head_size_of(config) // 2
        shape = (-1, 2, half) if to_adjacent else (-1, half, 2)
        return [part.unflatten(0, shape).transpose(1, 2).flatten(0, 2) for part in parts[:2]] + parts[2:]

    return Codec(
        lambda tensor, config: regroup(list(tensor.chunk(count)), config, to_adjacent=True),
        lambda parts, config: torch.cat(regroup(parts, config, to_adjacent=False)),
    )


def unused_rows(count: Callable[[ModelConfig], int]) -> Codec:
    """Return the codec of a table of theirs that begins with rows that no position reads."""
    return Codec(
        lambda tensor, config: [tensor[count(config) :]],
        lambda parts, config: F.pad(parts[0], (0, 0, count(config), 0)),
    )


SAME = Codec(lambda tensor, _: [tensor], lambda parts, _: parts[0])
# Row 0 of our segment table is the padding's.
SEGMENTS = Codec(lambda tensor, _: [F.pad(tensor, (0, 0, 1, 0))], lambda parts, _: parts[0][1:])
ONE_ROW = Codec(lambda tensor, _: [tensor[0]], lambda parts, _: parts[0][None])


def read_activation(name: str, key: str) -> str:
    """Return our name for the activation that their `key` names, or refuse one that we lack."""
    ours = _ACTIVATIONS.get(name, _OTHER_SPELLINGS.get(name))
    if ours is None:
        raise InputError(f"{key} names the activation {name!r}, which cannot be imported")
    return ours


def write_activation(ours: str | None) -> str:
    """Return their name for an activation of ours, or gelu if they have none."""
    return next((name for name, own in _ACTIVATIONS.items() if own == ours), "gelu")
