"""LLaMA, Qwen2 and Qwen3, the decoder-only families with rotary positions."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import half_split
from tencentpretrain.checkpoint.huggingface.families.bert import LAYER_SIZES
from tencentpretrain.checkpoint.huggingface.families.gpt2 import (
    CAUSAL,
    CAUSAL_HEADS,
    check_last_token,
    read_mask,
    write_mask,
)
from tencentpretrain.checkpoint.huggingface.family import Family, Rule, Values, require_equal, within
from tencentpretrain.checkpoint.huggingface.windows import global_period, read_layer_types, write_layer_types
from tencentpretrain.checkpoint.keys import (
    ATTENDED,
    DOWN,
    GATE,
    KEY,
    KEY_NORM,
    LAYER,
    QUERY,
    QUERY_NORM,
    UP,
    VALUE,
    WORDS,
)
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of


def _read_attention(theirs: Any) -> Values:
    rope = {key: value for key, value in theirs.rope_parameters.items() if key != "type"}
    if rope.pop("partial_rotary_factor", 1) != 1:
        raise InputError("partial_rotary_factor cannot be imported")
    ours = {"rotary_base": rope.pop("rope_theta"), "attention_head_size": getattr(theirs, "head_dim", None)}
    return ours | {"rotary_scaling": None if rope["rope_type"] == "default" else rope} | read_mask(theirs)


def _write_attention(ours: ModelConfig) -> Values:
    """Write the settings of attention in the spelling that every version of transformers reads."""
    scaling = None if ours.rotary_scaling is None else dict(ours.rotary_scaling)
    heads = {"head_dim": head_size_of(ours), "num_key_value_heads": ours.local_kv_heads_num or ours.heads_num}
    return heads | {"rope_theta": ours.rotary_base, "rope_scaling": scaling} | write_mask(ours)


def _read_llama(theirs: Any) -> Values:
    require_equal(theirs, "attention_bias", "mlp_bias")
    return _read_attention(theirs) | {"remove_transformer_bias": not theirs.attention_bias}


LLAMA = Family(
    "llama",
    "Llama",
    prefix="model",
    structure=CAUSAL
    | {"layernorm": "rms", "feed_forward": "gated"}
    | {"rotary_position_embedding": True, "remove_embedding_layernorm": True},
    settings=LAYER_SIZES
    | {"num_key_value_heads": "local_kv_heads_num", "hidden_act": "hidden_act"}
    | {"max_position_embeddings": "max_seq_length", "rms_norm_eps": "layernorm_eps"},
    dropouts=("attention_dropout",),
    harmless=("pretraining_tp",),
    check_tokenizer=check_last_token,
    body=[
        Rule("^embed_tokens", WORDS),
        *within(
            "^layers.#.",
            LAYER,
            Rule("input_layernorm", "layer_norm_1"),
            Rule("self_attn.q_proj", QUERY, half_split()),
            Rule("self_attn.k_proj", KEY, half_split()),
            Rule("self_attn.v_proj", VALUE),
            Rule("self_attn.o_proj", ATTENDED),
            Rule("post_attention_layernorm", "layer_norm_2"),
            Rule("mlp.gate_proj", GATE),
            Rule("mlp.up_proj", UP),
            Rule("mlp.down_proj", DOWN),
        ),
        Rule("^norm", "encoder.layer_norm"),
    ],
    heads=CAUSAL_HEADS,
    read_more=_read_llama,
    write_more=lambda ours: (
        _write_attention(ours) | dict.fromkeys(("attention_bias", "mlp_bias"), not ours.remove_transformer_bias)
    ),
)

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    name="Qwen2",
    structure=LLAMA.structure | {"remove_transformer_bias": True, "has_qkv_bias": True},
    required={"use_sliding_window": False},
    harmless=("sliding_window", "max_window_layers"),  # They act only with use_sliding_window.
    read_more=_read_attention,
    write_more=_write_attention,
)


def _window_offset(mask: str) -> int:
    """Return their sliding_window less our window: reading left to right, theirs counts the token itself."""
    return 1 if mask == "causal" else 0


def _read_qwen3(theirs: Any) -> Values:
    ours, every = _read_attention(theirs), read_layer_types(theirs.layer_types)
    window = theirs.sliding_window
    if every == 1:
        return ours
    if window is None or window < 1:
        raise InputError("layer_types that slide need use_sliding_window and a positive sliding_window")
    return ours | {"local_attention_window": window - _window_offset(ours["mask"]), "global_attention_every": every}


def _write_qwen3(ours: ModelConfig) -> Values:
    theirs = _write_attention(ours)
    if global_period(ours) > 1:
        window = ours.require("local_attention_window") + _window_offset(ours.mask)
        theirs |= {"use_sliding_window": True, "sliding_window": window, "layer_types": write_layer_types(ours)}
    return theirs


QWEN3 = dataclasses.replace(
    LLAMA,
    model_type="qwen3",
    name="Qwen3",
    structure=LLAMA.structure | {"remove_transformer_bias": True, "qk_norm": True, "qk_norm_gain": True},
    required={"attention_bias": False},
    harmless=("use_sliding_window", "max_window_layers"),  # Their class turns them into the keys that are read.
    body=[
        *LLAMA.body,
        *within(
            "^layers.#.self_attn.",
            LAYER,
            Rule("q_norm", QUERY_NORM, half_split()),
            Rule("k_norm", KEY_NORM, half_split()),
        ),
    ],
    read_more=_read_qwen3,
    write_more=_write_qwen3,
)
