"""The decoder-only families."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import BY_HEAD, half_split, transposed
from tencentpretrain.checkpoint.huggingface.family import (
    ATTENDED,
    DOWN,
    GATE,
    KEY,
    LAYER,
    LM_OUTPUT,
    POSITIONS,
    QKV,
    QUERY,
    UP,
    VALUE,
    WORDS,
    Family,
    Head,
    Rule,
    Values,
    require_equal,
    within,
)
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of

_CAUSAL = {"mask": "causal", "layernorm_positioning": "pre", "pooling": "last", "cls_head": "linear"}
_HEADS = {
    "lm": Head("ForCausalLM", [Rule("lm_head", LM_OUTPUT)]),
    "classifier": Head("ForSequenceClassification", [Rule("score", "output_layer_2")]),
}

GPT2 = Family(
    "gpt2",
    "GPT2",
    prefix="transformer",
    structure=_CAUSAL | {"embedding": ("word", "pos"), "layernorm": "standard", "remove_embedding_layernorm": True},
    settings={"n_embd": "hidden_size", "n_inner": "feedforward_size", "n_layer": "layers_num", "n_head": "heads_num"}
    | {"n_positions": "max_seq_length", "activation_function": "hidden_act", "layer_norm_epsilon": "layernorm_eps"},
    dropouts=("resid_pdrop", "embd_pdrop", "attn_pdrop"),
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    body=[
        Rule("^wte", WORDS),
        Rule("^wpe", POSITIONS),
        *within(
            "^h.#.",
            LAYER,
            Rule("ln_1", "layer_norm_1"),
            Rule("attn.c_attn", QKV, transposed(3)),
            Rule("attn.c_proj", ATTENDED, transposed()),
            Rule("ln_2", "layer_norm_2"),
            Rule("mlp.c_fc", UP, transposed()),
            Rule("mlp.c_proj", DOWN, transposed()),
        ),
        Rule("^ln_f", "encoder.layer_norm"),
    ],
    heads=_HEADS | {"lm": _HEADS["lm"]._replace(architecture="LMHeadModel")},
    read_more=lambda theirs: {"feedforward_size": theirs.n_inner or 4 * theirs.n_embd},
)

BLOOM = Family(
    "bloom",
    "Bloom",
    prefix="transformer",
    structure=_CAUSAL | {"layernorm": "standard", "alibi_position_embedding": True, "hidden_act": "gelu_fast"},
    settings={
        "hidden_size": "hidden_size",
        "n_layer": "layers_num",
        "n_head": "heads_num",
        "layer_norm_epsilon": "layernorm_eps",
    },
    dropouts=("hidden_dropout", "attention_dropout"),
    required={"apply_residual_connection_post_layernorm": False},
    body=[
        Rule("^word_embeddings", WORDS),
        Rule("^word_embeddings_layernorm", "embedding.layer_norm"),
        *within(
            "^h.#.",
            LAYER,
            Rule("input_layernorm", "layer_norm_1"),
            Rule("self_attention.query_key_value", QKV, BY_HEAD),
            Rule("self_attention.dense", ATTENDED),
            Rule("post_attention_layernorm", "layer_norm_2"),
            Rule("mlp.dense_h_to_4h", UP),
            Rule("mlp.dense_4h_to_h", DOWN),
        ),
        Rule("^ln_f", "encoder.layer_norm"),
    ],
    heads=_HEADS,
    read_more=lambda theirs: {"feedforward_size": 4 * theirs.hidden_size},
)


def _read_rotary(theirs: Any) -> Values:
    rope = {key: value for key, value in theirs.rope_parameters.items() if key != "type"}
    if rope.pop("partial_rotary_factor", 1) != 1:
        raise InputError("partial_rotary_factor cannot be imported")
    ours = {"rotary_base": rope.pop("rope_theta"), "attention_head_size": getattr(theirs, "head_dim", None)}
    return ours | {"rotary_scaling": None if rope["rope_type"] == "default" else rope}


def _write_rotary(ours: ModelConfig) -> Values:
    """In the spelling that every version of transformers reads."""
    scaling = ours.rotary_scaling and dict(ours.rotary_scaling)
    heads = {"head_dim": head_size_of(ours), "num_key_value_heads": ours.local_kv_heads_num or ours.heads_num}
    return heads | {"rope_theta": ours.rotary_base, "rope_scaling": scaling}


def _read_llama(theirs: Any) -> Values:
    require_equal(theirs, "attention_bias", "mlp_bias")
    return _read_rotary(theirs) | {"remove_transformer_bias": not theirs.attention_bias}


LLAMA = Family(
    "llama",
    "Llama",
    prefix="model",
    structure=_CAUSAL
    | {
        "layernorm": "rms",
        "feed_forward": "gated",
        "rotary_position_embedding": True,
        "remove_embedding_layernorm": True,
    },
    settings={"hidden_size": "hidden_size", "intermediate_size": "feedforward_size", "num_hidden_layers": "layers_num"}
    | {"num_attention_heads": "heads_num", "num_key_value_heads": "local_kv_heads_num", "hidden_act": "hidden_act"}
    | {"max_position_embeddings": "max_seq_length", "rms_norm_eps": "layernorm_eps"},
    dropouts=("attention_dropout",),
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
    heads=_HEADS,
    read_more=_read_llama,
    write_more=lambda ours: (
        _write_rotary(ours) | dict.fromkeys(("attention_bias", "mlp_bias"), not ours.remove_transformer_bias)
    ),
)

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    name="Qwen2",
    structure=LLAMA.structure | {"remove_transformer_bias": True, "has_qkv_bias": True},
    required={"use_sliding_window": False},
    read_more=_read_rotary,
    write_more=_write_rotary,
)
