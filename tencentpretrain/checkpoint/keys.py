"""The names under which weights are stored."""

import logging
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from tencentpretrain.model import Model

logger = logging.getLogger(__name__)

HEAD_PREFIXES = ("target.", "output_layer", "classifier.", "crf.", "dense.")
WORDS, POSITIONS = "embedding.word.embedding", "embedding.pos.embedding"
LAYER, DECODER_LAYER = "encoder.transformer.#.", "decoder.transformer_decoder.#."
QUERY, KEY, VALUE = QKV = tuple(f"self_attn.linear_layers.{number}" for number in range(3))
QUERY_NORM, KEY_NORM = "self_attn.query_layer_norm", "self_attn.key_layer_norm"
ATTENDED = "self_attn.final_linear"
ATTENDED_NORM, FED_NORM = "attended_layer_norm", "fed_layer_norm"
GATE, UP, DOWN = (f"feed_forward.linear_{name}" for name in ("gate", "1", "2"))
LM_OUTPUT = "target.lm.output_layer"
TIED_OUTPUTS = {f"{LM_OUTPUT}.weight", "target.mlm.linear_2.weight"}  # Those that may be the word table.
DENSE = "dense"  # The layers after a sentence model's pooling.
POOLER = "target.pooler"  # No model of ours has it; it waits in an imported checkpoint for the way back.

# UER-py's names, and those that some of the original's own scripts write by mistake.
_OLD_NAMES = [
    (r"target\.decoder\.", "decoder."),
    (r"target\.embedding\.", "tgt_embedding."),
    (r"embedding\.(embedding_[01]\.|stream_[01]_layer_norm\.)", r"embedding.dual.\1"),
    (r"((?:tgt_)?embedding\.(?:dual\.embedding_[01]\.)?)(word|pos|seg)(?:ition|ment)?_embedding\.", r"\1\2.embedding."),
    (r"target\.(?:mlm_)?(linear_[12]\.|layer_norm\.)", r"target.mlm.\1"),
    (r"target\.(?:sp|nsp|sop)_(linear_[12]\.)", r"target.sp.\1"),
    (r"target\.output_layer\.", "target.lm.output_layer."),
]


def modern_name(name: str) -> str:
    """Return today's name for a weight that an older file names otherwise."""
    for old, new in _OLD_NAMES:
        name = re.sub(f"^{old}", new, name)
    return name


def as_two_towers(tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Return a single model's weights under the names of both sides of a dual one. A dual model's stay as they are."""
    if any(name.startswith(("embedding.dual.", "encoder.encoder_")) for name in tensors):
        return dict(tensors)
    logger.info("%s: has one tower, from which both start", source)
    towers = {"embedding": "embedding.dual.embedding", "encoder": "encoder.encoder"}
    doubled: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        part, _, rest = name.partition(".")
        if part in towers:
            doubled |= {f"{towers[part]}_{side}.{rest}": tensor for side in (0, 1)}
        else:
            doubled[name] = tensor
    return doubled


def stored_tensors(model: Model) -> dict[str, Tensor]:
    """Return the model's own tensors by their stored names. A shared tensor appears under each of its names."""
    return {stored_name(model, name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def distinct_tensors(model: Model) -> dict[str, Tensor]:
    """Return each of the model's own tensors once, under the first of its stored names."""
    first_names: dict[Tensor, str] = {}
    for name, tensor in stored_tensors(model).items():
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def stored_name(model: Model, name: str) -> str:
    """Return the name in a checkpoint of a tensor of the model's state dict; a head may store it under another."""
    for target_name, target in model.targets.items():
        for inner, outer in target.stored_as.items():
            if name.startswith(prefix := f"target.{target_name}.{inner}."):
                return f"{outer}.{name.removeprefix(prefix)}"
    return name


def list_names(names: Iterable[str]) -> str:
    """List the first few names, for a message."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def word_table(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the word table that an output layer would be tied to, if there is one."""
    return tensors.get(f"{WORDS}.weight", tensors.get(f"tgt_{WORDS}.weight"))
