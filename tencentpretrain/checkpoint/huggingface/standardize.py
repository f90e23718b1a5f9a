"""Rewrite the original's peculiar parts as the ordinary ones that compute the same."""

import dataclasses
import logging
import math
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.keys import (
    KEY,
    KEY_NORM,
    LM_OUTPUT,
    POOLER,
    POSITIONS,
    QUERY,
    QUERY_NORM,
    WORDS,
    stored_tensors,
)
from tencentpretrain.config import ModelConfig
from tencentpretrain.embeddings.text import SinusoidalPosEmbedding
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of
from tencentpretrain.layers.norms import DEFAULT_EPS
from tencentpretrain.model import Model

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

_BART_EPS = 1e-5  # Their BART and Pegasus have no setting for it.
_BART_GAIN = 32.0


def standard_config(config: ModelConfig) -> ModelConfig:
    """Return the config of a model that computes the same with parts that transformers has."""
    changes: dict[str, Any] = {"target": tuple("classifier" if name == "cls" else name for name in config.target)}
    if config.input_kind == "speech":
        changes["exact_speech_length"] = True
    if config.input_kind == "patch":
        changes |= {"has_patch_bias": True, "max_seq_length": config.patches_num}
        if config.cls_head == "tanh" and "classifier" in changes["target"]:
            changes["target"] = ()
    if config.encoder == "dual" and config.side(1).reads_only_patches:
        changes["stream_1"] = config.require("stream_1") | {"max_seq_length": config.side(1).patches_num}
    if config.layernorm == "normal":
        if config.layernorm_eps > DEFAULT_EPS:
            raise InputError(f"layernorm_eps {config.layernorm_eps} is too large for a normal norm to be made standard")
        changes |= {"layernorm": "standard", "layernorm_eps": _BART_EPS if config.decoder else DEFAULT_EPS**2}
    elif config.layernorm in ("t5", "rms") and not config.decoder:
        changes["layernorm"] = "rms"
        if config.qk_norm and config.layernorm_eps > 0 and config.encoder != "dual":
            changes["qk_norm_gain"] = True
    if config.embedding == config.tgt_embedding == ("word", "sinusoidalpos"):
        changes |= dict.fromkeys(("embedding", "tgt_embedding"), ("word", "pos")) | {"scale_embedding": True}
    if _is_the_originals_bart(config) and "lm" in config.target:
        changes["has_lmtarget_bias"] = True
    return dataclasses.replace(config, **changes)


def standardize(model: Model) -> tuple[ModelConfig, Tensors]:
    """Return that config for the model, and the tensors that go with it."""
    config, standard = model.config, standard_config(model.config)
    tensors = {name: tensor.detach() for name, tensor in stored_tensors(model).items()}
    _trim_patch_tables(config, tensors)
    if standard.exact_speech_length != config.exact_speech_length:
        logger.warning(
            "transformers keeps the last frames of a recording, which this model drops, so results differ slightly"
        )
    for old, new in {"target.cls.linear_": "output_layer_", "target.cls.layer_norm": "output_layer_norm"}.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    if config.input_kind == "patch":
        _as_their_vit(config, tensors)
    if config.layernorm == "normal":
        for name in [name for name in tensors if name.endswith(".gamma") and f"{name[:-5]}beta" in tensors]:
            tensors[name] = tensors[name] * math.sqrt(1 - 1 / len(tensors[name]))
    if standard.qk_norm_gain != config.qk_norm_gain:
        _add_qk_gains(tensors, config)
    if standard.embedding != config.embedding:
        table = SinusoidalPosEmbedding(config).at(torch.arange(config.max_seq_length))
        tensors |= {f"{side}{POSITIONS}.weight": table for side in ("", "tgt_")}
    if standard.has_lmtarget_bias != config.has_lmtarget_bias:
        tensors[f"{LM_OUTPUT}.bias"] = torch.zeros(len(tensors[f"{LM_OUTPUT}.weight"]))
    has_embedding_norm = not config.remove_embedding_layernorm and config.layernorm_positioning == "post"
    if _is_the_originals_bart(config) and has_embedding_norm:
        _enlarge_embeddings(tensors, config)
    return standard, tensors


def _is_the_originals_bart(config: ModelConfig) -> bool:
    return bool(config.decoder) and config.layernorm == "normal" and config.input_kind == "text"


def qk_scale(config: ModelConfig) -> float:
    """Return the factor on exported queries and keys: a plain QK-norm's epsilon becomes layernorm_eps there."""
    return math.sqrt(config.layernorm_eps / DEFAULT_EPS) if config.qk_norm and not config.qk_norm_gain else 1.0


def _add_qk_gains(tensors: Tensors, config: ModelConfig) -> None:
    """Give a plain QK-norm gains of one."""
    for projection, norm in ((QUERY, QUERY_NORM), (KEY, KEY_NORM)):
        for name in [name for name in tensors if f".{projection}." in name]:
            tensors[name] = tensors[name] * qk_scale(config)
            layer = name.partition(projection)[0]
            size = len(tensors[name]) if config.qk_norm_across_heads else head_size_of(config)
            tensors[f"{layer}{norm}.weight"] = torch.ones(size)


def _trim_patch_tables(config: ModelConfig, tensors: Tensors) -> None:
    """Cut the position table to a row for each patch, as theirs has."""
    name = "embedding.dual.embedding_1.pos.embedding.weight" if config.encoder == "dual" else f"{POSITIONS}.weight"
    if config.sides[-1].reads_only_patches and name in tensors:
        tensors[name] = tensors[name][: config.sides[-1].patches_num]


def _as_their_vit(config: ModelConfig, tensors: Tensors) -> None:
    tensors.setdefault("embedding.patch.projection.bias", torch.zeros(config.require("emb_size")))
    if config.cls_head == "tanh" and "output_layer_1.weight" in tensors:
        logger.warning(
            "Their ViT classifier has no hidden layer: ours becomes the pooler, and the class layer is left out"
        )
        tensors |= {f"{POOLER}.{part}": tensors[f"output_layer_1.{part}"] for part in ("weight", "bias")}


def _enlarge_embeddings(tensors: Tensors, config: ModelConfig) -> None:
    """Scale up embeddings so small that BART's epsilon would shift their norm by a percent. The norm undoes it."""
    table, output = tensors.get(f"{WORDS}.weight"), tensors.get(f"{LM_OUTPUT}.weight")
    for name in tensors:
        if name.endswith(".embedding.weight"):
            tensors[name] = tensors[name] * _BART_GAIN
    if table is not None and output is not None and torch.equal(table, output):  # Keep them tied.
        tensors[f"{LM_OUTPUT}.weight"] = tensors[f"{WORDS}.weight"]
        last_norm = f"decoder.transformer_decoder.{config.require('decoder_layers_num') - 1}.layer_norm_3"
        for name in (f"{last_norm}.gamma", f"{last_norm}.beta"):
            tensors[name] = tensors[name] / _BART_GAIN
