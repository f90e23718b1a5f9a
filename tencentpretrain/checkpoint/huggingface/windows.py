"""Their `layer_types`, which say which layers see only nearby tokens, as our `global_attention_every`."""

from collections.abc import Sequence

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


def read_layer_types(types: Sequence[str]) -> int:
    """Return how many layers lie from one global layer to the next, or refuse a pattern that we cannot express."""
    every = [*types, "full_attention"].index("full_attention", 1)
    if list(types) != _layer_types(len(types), every):
        raise InputError("layer_types can be imported only if layers 0, N, 2N... are full_attention and the rest slide")
    return every


def write_layer_types(ours: ModelConfig) -> list[str]:
    """Return their name for the attention of each of our layers."""
    return _layer_types(ours.require("layers_num"), global_period(ours))


def global_period(ours: ModelConfig) -> int:
    """Return the least `global_attention_every` that gives the model's layers. It is 1 if none is local."""
    if ours.local_attention_window is None:
        return 1
    return min(ours.global_attention_every, ours.require("layers_num"))


def _layer_types(depth: int, every: int) -> list[str]:
    return ["sliding_attention" if number % every else "full_attention" for number in range(depth)]
