"""Settle the architecture from the settings, the tokenizer and the stored model."""

import itertools
from collections.abc import Sequence

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


def check_inputs(config: ModelConfig, given: Sequence[str], reader: str) -> None:
    """`given` is what `reader` feeds the model: a ModelConfig.input_kind, or one for each side."""
    own = [config.side(0).input_kind, config.side(1).input_kind] if config.encoder == "dual" else [config.input_kind]
    for kind, wanted in zip(own, itertools.cycle(given)):
        if kind != wanted:
            part = {"text": "word"}
            raise InputError(
                f"{reader} needs the embedding {part.get(wanted, wanted)}, but this model has {part.get(kind, kind)}"
            )
    if len(given) > len(own):
        raise InputError(f"{reader} needs the dual encoder")
