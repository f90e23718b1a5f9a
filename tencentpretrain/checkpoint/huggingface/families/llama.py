"""LLaMA and its close kin: Mistral, Qwen2, Qwen3 and OLMo 2."""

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
from tencentpretrain.checkpoint.huggingface.windows import SLIDING, read_window, write_layer_types, write_window
from tencentpretrain.checkpoint.keys import (
    ATTENDED,
    ATTENDED_NORM,
    DOWN,
    FED_NORM,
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

PROJECTIONS = [
    Rule("self_attn.q_proj", QUERY, half_split()),
    Rule("self_attn.k_proj", KEY, half_split()),
    Rule("self_attn.v_proj", VALUE),
    Rule("self_attn.o_proj", ATTENDED),
    Rule("mlp.gate_proj", GATE),
    Rule("mlp.up_proj", UP),
    Rule("mlp.down_proj", DOWN),
]
_INPUT_NORMS = [Rule("input_layernorm", "layer_norm_1"), Rule("post_attention_layernorm", "layer_norm_2")]
_QK_NORMS = [Rule("self_attn.q_norm", QUERY_NORM, half_split()), Rule("self_attn.k_norm", KEY_NORM, half_split())]


def read_rope(parameters: Values) -> Values:
    """Return our settings for one set of their `rope_parameters`."""
    rope = {key: value for key, value in parameters.items() if key != "type"}
    if rope.pop("partial_rotary_factor", 1) != 1:
        raise InputError("partial_rotary_factor cannot be imported")
    base = rope.pop("rope_theta")
    return {"rotary_base": base, "rotary_scaling": None if rope["rope_type"] == "default" else rope}


def _body(*norms: Rule) -> list[Rule]:
    layer = within("^layers.#.", LAYER, *PROJECTIONS, *norms)
    return [Rule("^embed_tokens", WORDS), *layer, Rule("^norm", "encoder.layer_norm")]


def _read_attention(theirs: Any) -> Values:
    head_size = {"attention_head_size": getattr(theirs, "head_dim", None)}
    return read_rope(theirs.rope_parameters) | head_size | read_mask(theirs)


def write_attention(ours: ModelConfig) -> Values:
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
    body=_body(*_INPUT_NORMS),
    heads=CAUSAL_HEADS,
    read_more=_read_llama,
    write_more=lambda ours: (
        write_attention(ours) | dict.fromkeys(("attention_bias", "mlp_bias"), not ours.remove_transformer_bias)
    ),
)

_UNBIASED = LLAMA.structure | {"remove_transformer_bias": True}


def _read_mistral(theirs: Any) -> Values:
    if hasattr(theirs, "layer_types"):
        raise InputError("layer_types cannot be imported: transformers then takes the model for a Ministral")
    ours = _read_attention(theirs)
    if theirs.sliding_window is None:
        return ours
    return ours | read_window([SLIDING] * theirs.num_hidden_layers, theirs.sliding_window, ours["mask"])


MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    name="Mistral",
    structure=_UNBIASED,
    read_more=_read_mistral,
    write_more=lambda ours: write_attention(ours) | {"sliding_window": write_window(ours)},
)


def _read_qwen(theirs: Any) -> Values:
    ours = _read_attention(theirs)
    return ours | read_window(theirs.layer_types, theirs.sliding_window, ours["mask"])


def _write_qwen(ours: ModelConfig) -> Values:
    theirs = write_attention(ours) | {"use_sliding_window": bool(ours.local_layers)}
    if ours.local_layers:
        theirs |= {"sliding_window": write_window(ours), "layer_types": write_layer_types(ours)}
    return theirs


QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    name="Qwen2",
    structure=_UNBIASED | {"has_qkv_bias": True},
    harmless=("use_sliding_window", "max_window_layers"),  # Their class turns them into the keys that are read.
    read_more=_read_qwen,
    write_more=_write_qwen,
)

QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    name="Qwen3",
    structure=_UNBIASED | {"qk_norm": True, "qk_norm_gain": True},
    required={"attention_bias": False},
    body=_body(*_INPUT_NORMS, *_QK_NORMS),
)

OLMO2 = dataclasses.replace(
    LLAMA,
    model_type="olmo2",
    name="Olmo2",
    structure=QWEN3.structure | {"qk_norm_across_heads": True, "layernorm_positioning": "output"},
    required={"attention_bias": False},
    body=_body(
        *_QK_NORMS, Rule("post_attention_layernorm", ATTENDED_NORM), Rule("post_feedforward_layernorm", FED_NORM)
    ),
    read_more=_read_attention,
    write_more=write_attention,
)
