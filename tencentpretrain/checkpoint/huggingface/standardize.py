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


def standardize(model: Model) -> tuple[ModelConfig, Tensors]:
    """Return the config and tensors of a model that computes the same with parts that transformers has."""
    config, changes = model.config, dict[str, Any]()
    tensors = {name: tensor.detach() for name, tensor in stored_tensors(model).items()}
    if config.encoder == "dual" or config.input_kind == "patch":
        config = _trim_patch_tables(config, tensors)
    if config.input_kind == "speech" and not config.exact_speech_length:
        logger.warning(
            "transformers keeps the last frames of a recording, which this model drops, so results differ slightly"
        )
        changes["exact_speech_length"] = True
    if "cls" in config.target:
        changes["target"] = tuple("classifier" if name == "cls" else name for name in config.target)
        renamed = {"target.cls.linear_": "output_layer_", "target.cls.layer_norm": "output_layer_norm"}
        for old, new in renamed.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    if config.input_kind == "patch":
        changes |= _as_their_vit(config, tensors)
    if config.layernorm == "normal":
        if config.layernorm_eps > DEFAULT_EPS:
            raise InputError(f"layernorm_eps {config.layernorm_eps} is too large for a normal norm to be made standard")
        changes |= {"layernorm": "standard", "layernorm_eps": _BART_EPS if config.decoder else DEFAULT_EPS**2}
        for name in [name for name in tensors if name.endswith(".gamma")]:
            tensors[name] = tensors[name] * math.sqrt(1 - 1 / len(tensors[name]))
    elif config.layernorm in ("t5", "rms") and not config.decoder:
        changes["layernorm"] = "rms"
        if config.qk_norm and not config.qk_norm_gain and config.layernorm_eps > 0 and config.encoder != "dual":
            changes["qk_norm_gain"] = True
            _add_qk_gains(tensors, config)
    if config.embedding == config.tgt_embedding == ("word", "sinusoidalpos"):
        changes |= dict.fromkeys(("embedding", "tgt_embedding"), ("word", "pos")) | {"scale_embedding": True}
        table = SinusoidalPosEmbedding(config).at(torch.arange(config.max_seq_length))
        tensors |= {f"{side}{POSITIONS}.weight": table for side in ("", "tgt_")}
    if config.decoder and config.layernorm == "normal" and config.input_kind == "text":
        if not config.has_lmtarget_bias and "lm" in config.target:
            changes["has_lmtarget_bias"] = True
            tensors[f"{LM_OUTPUT}.bias"] = torch.zeros(len(tensors[f"{LM_OUTPUT}.weight"]))
        if not config.remove_embedding_layernorm and config.layernorm_positioning == "post":
            _enlarge_embeddings(tensors, config)
    return dataclasses.replace(config, **changes), tensors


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


def _trim_patch_tables(config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """Cut the position table to a row for each patch, as theirs has."""
    is_dual = config.encoder == "dual"
    side = config.side(1) if is_dual else config
    name = "embedding.dual.embedding_1.pos.embedding.weight" if is_dual else f"{POSITIONS}.weight"
    if not side.reads_only_patches or name not in tensors:
        return config
    tensors[name] = tensors[name][: side.patches_num]
    if is_dual:
        return dataclasses.replace(config, stream_1=config.require("stream_1") | {"max_seq_length": side.patches_num})
    return dataclasses.replace(config, max_seq_length=side.patches_num)


def _as_their_vit(config: ModelConfig, tensors: Tensors) -> dict[str, Any]:
    changes: dict[str, Any] = {"has_patch_bias": True}
    tensors.setdefault("embedding.patch.projection.bias", torch.zeros(config.require("emb_size")))
    if config.cls_head == "tanh" and "output_layer_1.weight" in tensors:
        logger.warning(
            "Their ViT classifier has no hidden layer: ours becomes the pooler, and the class layer is left out"
        )
        tensors |= {f"{POOLER}.{part}": tensors[f"output_layer_1.{part}"] for part in ("weight", "bias")}
        changes["target"] = ()
    return changes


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
