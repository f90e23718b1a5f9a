"""Gemma 3's text model: norms on both sides of each block, and two kinds of rotary positions."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import SAME, Codec, half_split
from tencentpretrain.checkpoint.huggingface.families.llama import PROJECTIONS, QWEN3, read_rope, write_attention
from tencentpretrain.checkpoint.huggingface.family import Rule, Values, within
from tencentpretrain.checkpoint.huggingface.windows import FULL, SLIDING, read_window, write_layer_types, write_window
from tencentpretrain.checkpoint.keys import ATTENDED_NORM, FED_NORM, KEY_NORM, LAYER, QUERY_NORM, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import scale_of


def _gain(order: Codec = SAME) -> Codec:
    """Return the codec of a norm's gain, which they store less one."""
    return Codec(
        lambda tensor, config: order.read(tensor.float() + 1, config),
        lambda parts, config: order.write(parts, config) - 1,
    )


def _read_gemma(theirs: Any) -> Values:
    local_rope = read_rope(theirs.rope_parameters[SLIDING])
    if local_rope["rotary_scaling"]:
        raise InputError(f"scaled rope_parameters cannot be imported for {SLIDING}")
    if theirs.query_pre_attn_scalar <= 0:
        raise InputError(f"query_pre_attn_scalar {theirs.query_pre_attn_scalar} cannot be imported")
    return {
        **read_rope(theirs.rope_parameters[FULL]),
        **read_window(theirs.layer_types, theirs.sliding_window, "causal"),
        "local_rotary_base": local_rope["rotary_base"],
        "attention_head_size": theirs.head_dim,
        "attention_scale": theirs.query_pre_attn_scalar**-0.5,
        "logit_softcap": theirs.final_logit_softcapping,
    }


def _write_gemma(ours: ModelConfig) -> Values:
    theirs = write_attention(ours) | {
        "layer_types": write_layer_types(ours),
        "sliding_window": write_window(ours) or ours.max_seq_length,
        "rope_local_base_freq": ours.local_rotary_base or ours.rotary_base,
        "query_pre_attn_scalar": round(max(scale_of(ours), 1e-6) ** -2),
        "final_logit_softcapping": ours.logit_softcap,
    }
    if "lm" in ours.target:  # The one class whose name lacks "Text".
        theirs["architectures"] = ["Gemma3ForCausalLM"]
    return theirs


GEMMA3 = dataclasses.replace(
    QWEN3,
    model_type="gemma3_text",
    name="Gemma3Text",
    structure=QWEN3.structure
    | {"layernorm_positioning": "sandwich", "scale_embedding": True, "remove_local_rotary_scaling": True},
    settings={"hidden_activation" if name == "hidden_act" else name: own for name, own in QWEN3.settings.items()},
    harmless=(),
    harmless_values={"use_bidirectional_attention": None, "is_causal": True},
    body=[
        Rule("^embed_tokens", WORDS),
        *within(
            "^layers.#.",
            LAYER,
            *PROJECTIONS,
            Rule("self_attn.q_norm", QUERY_NORM, _gain(half_split())),
            Rule("self_attn.k_norm", KEY_NORM, _gain(half_split())),
            Rule("input_layernorm", "layer_norm_1", _gain()),
            Rule("post_attention_layernorm", ATTENDED_NORM, _gain()),
            Rule("pre_feedforward_layernorm", "layer_norm_2", _gain()),
            Rule("post_feedforward_layernorm", FED_NORM, _gain()),
        ),
        Rule("^norm", "encoder.layer_norm", _gain()),
    ],
    read_more=_read_gemma,
    write_more=_write_gemma,
)
