"""Which family can express one of our models."""

import dataclasses
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tencentpretrain.checkpoint.huggingface.families import str2family
from tencentpretrain.checkpoint.huggingface.family import Family, Values
from tencentpretrain.checkpoint.huggingface.preprocessing import PREPROCESSING
from tencentpretrain.checkpoint.huggingface.reading import parse_config
from tencentpretrain.checkpoint.huggingface.standardize import standard_config
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of, scale_of

# These do not change what the model computes for given ids, or are settled from the tensors.
_IMMATERIAL = {
    *("dropout", "pad_id", "labels_num", "target", "tie_weights", "huggingface_type", "tgt_vocab_size"),
    *("prefix_lm_loss", "label_smoothing", "ignore_index", "plugin_options"),
    *("init_method_std", "init_method_xavier_uniform", "zero_init_outputs"),
    *(
        "image_crop_scale",
        "image_background",
        "specaugment",
        "position_resample",
        "dense_sizes",
        "dense_acts",
        *PREPROCESSING,
    ),
}


@dataclasses.dataclass(init=False)
class _Written(SimpleNamespace):
    """Stands for a config class of transformers that declares nothing."""

    sub_configs = ()


def export_fault(config: ModelConfig) -> str | None:
    """Say why a model that is trained with this config will not export whole, if it will not."""
    if config.reads_only_patches and config.cls_head == "tanh" and {"cls", "classifier"} & set(config.target):
        return "their ViT classifier has no hidden layer, so only the body exports; --cls_head affine exports whole"
    try:
        standard = standard_config(exported_part(dataclasses.replace(config, use_lora=False)))
        if not any(_plainly_fits(family, standard) for family in str2family.values()):
            choose_family(standard)
    except InputError as error:
        return str(error)
    return None


def exported_part(config: ModelConfig) -> ModelConfig:
    """Return what transformers is to hold of a model: of one that gives vectors, only its tower."""
    if config.crf_target:
        raise InputError("no Hugging Face family has a CRF")
    if config.target == ("vector",):
        return dataclasses.replace(config, target=())
    if config.encoder != "dual" or "clr" in config.target:
        return config
    side = config.side(0)
    if not config.tie_weights or side.pooling != config.side(1).pooling:
        raise InputError("has two towers, but sentence-transformers has one; train with --tie_weights")
    if not (config.remove_dual_layernorm or side.remove_embedding_layernorm):
        raise InputError("normalises its embeddings twice, which no Hugging Face family does")
    return dataclasses.replace(side, target=())


def choose_family(config: ModelConfig) -> Family:
    """Return a family that can express the model, which it can if the config comes back the same from it."""
    if config.encoder != "transformer" and config.target != ("clr",):
        raise InputError(f"no Hugging Face family has encoder {json.dumps(config.encoder)}")
    candidates = [name for name, family in str2family.items() if family.input_kind == config.input_kind]
    if not candidates:
        raise InputError(f"no Hugging Face family has the embedding {config.input_kind}")
    misfits = {}
    for name in sorted(candidates, key=lambda name: name != config.huggingface_type):
        misfits[name] = _misfits(str2family[name], config)
        if not misfits[name]:
            return str2family[name]
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    raise InputError(f"no Hugging Face family fits; the nearest, {nearest}, cannot have {', '.join(misfits[nearest])}")


def _plainly_fits(family: Family, config: ModelConfig) -> bool:
    """Importing transformers would delay every run by seconds, and most configs read back without its class."""
    if family.input_kind != config.input_kind or config.encoder != "transformer":
        return False
    try:
        return not _misfits(family, config, lambda _, keys: _Written(**keys, architectures=None))
    except (AttributeError, KeyError, TypeError):  # The class derives a key that the family reads.
        return False


def _misfits(family: Family, config: ModelConfig, parse: Callable[[Family, Values], Any] = parse_config) -> list[str]:
    try:
        values = family.read_config(parse(family, family.write_config(config)))
        returned = dataclasses.replace(ModelConfig(**values), target=config.target)
    except InputError:
        return [f"{name} {json.dumps(value)}" for name, value in _material(config).items()]
    ours, theirs = _material(config), _material(returned)
    differing = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
    if any(target not in family.heads for target in config.target):
        differing.append("target")
    shown = {"target": config.target} | ours
    return [f"{name} {json.dumps(shown[name])}" for name in differing]


def _material(config: ModelConfig) -> Values:
    """Return the settings that decide what the model computes, with equivalent spellings made the same."""
    if config.encoder == "dual":
        sides = (dataclasses.replace(config.side(at), target=("classifier",), cls_head="tanh") for at in (0, 1))
        own = {f"stream_{at} {name}": value for at, side in enumerate(sides) for name, value in _material(side).items()}
        return own | {name: getattr(config, name) for name in ("projection", "remove_dual_layernorm")}
    values = config.to_dict() | {"attention_head_size": head_size_of(config), "embedding": sorted(config.embedding)}
    values["local_kv_heads_num"] = config.local_kv_heads_num or config.heads_num
    values["local_rotary_base"] = config.local_rotary_base or config.rotary_base
    if config.mlm_act == config.hidden_act:
        values["mlm_act"] = None
    ignored = set(_IMMATERIAL)
    if "classifier" not in config.target:
        ignored |= {"pooling", "cls_head", "unweighted_pooling"}
    if "pos" not in config.embedding:
        ignored.add("max_seq_length")
    if config.pooling == "first" or config.projection:
        ignored.add("unweighted_pooling")
    if "sinusoidalpos" in config.embedding:
        ignored.add("scale_embedding")
    if (
        config.attention_scale == scale_of(dataclasses.replace(config, attention_scale=None))
        and not config.remove_attention_scale
    ):
        values["attention_scale"] = None
    values["local_attention_layers"] = config.local_layers
    ignored.add("global_attention_every")
    if not config.local_layers:
        values["local_attention_window"] = None
        ignored.add("local_rotary_base")
    if not (config.local_layers and config.rotary_scaling):
        ignored.add("remove_local_rotary_scaling")
    options = options_of(ModelConfig)
    return {name: values[name] for name in values if name not in ignored and options[name].applies(vars(config))}
