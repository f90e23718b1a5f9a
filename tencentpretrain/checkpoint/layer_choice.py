"""A shallower model, made of some of another's layers."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tencentpretrain.checkpoint.weights import Checkpoint
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError

_LAYER = re.compile(r"encoder\.transformer\.(\d+)\.(.*)")


def with_layers(checkpoint: Checkpoint, numbers: Sequence[int]) -> Checkpoint:
    """Keep these layers of the encoder, in this order, and all that lies outside the layers."""
    if "config" not in checkpoint.about or not any(map(_LAYER.fullmatch, checkpoint.tensors)):
        raise InputError(f"{checkpoint.path}: --teacher_layers needs a stack of transformer layers, with its config")
    config = ModelConfig(**checkpoint.about["config"])
    if max(numbers) >= (depth := config.require("layers_num")):
        raise InputError(f"{checkpoint.path}: --teacher_layers has {max(numbers)}, but its layers are 0 to {depth - 1}")
    if config.remove_first_layernorm and (numbers[0] != 0 or 0 in numbers[1:]):
        raise InputError(f"{checkpoint.path}: its layer 0 has no first norm, so --teacher_layers must begin with it")
    tensors: dict[str, Tensor] = {}
    for name, tensor in checkpoint.tensors.items():
        if found := _LAYER.fullmatch(name):
            places = (place for place, number in enumerate(numbers) if number == int(found[1]))
            tensors |= {f"encoder.transformer.{place}.{found[2]}": tensor for place in places}
        else:
            tensors[name] = tensor
    local = tuple(place for place, number in enumerate(numbers) if number in config.local_layers)
    window = config.local_attention_window if local else None
    shallow = replace(
        config, layers_num=len(numbers), local_attention_window=window, local_attention_layers=local or None
    )
    return Checkpoint(checkpoint.path, tensors, checkpoint.about | {"config": shallow.to_dict()})
