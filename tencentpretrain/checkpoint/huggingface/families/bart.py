"""BART and its close kin: Pegasus and Speech2Text."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import ONE_ROW, SAME, Codec, unused_rows
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, Values, attention, within
from tencentpretrain.checkpoint.keys import DECODER_LAYER, DOWN, LAYER, LM_OUTPUT, POSITIONS, UP, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError

TWO_STACKS = {"decoder": "transformer", "share_embedding": True}
# A tied model stores only `shared`. An untied one reads the other two.
WORD_TABLES = [
    Rule("^encoder.embed_tokens", WORDS),
    Rule("^decoder.embed_tokens", f"tgt_{WORDS}"),
    Rule("^shared", WORDS),
]
_LM_HEAD = [Rule("lm_head.weight", f"{LM_OUTPUT}.weight"), Rule("final_logits_bias", f"{LM_OUTPUT}.bias", ONE_ROW)]


def unused_word_tables(ours: ModelConfig) -> list[str]:
    """Name the rules of `WORD_TABLES` that do not apply to this model."""
    return [".embed_tokens."] if ours.tie_weights else []


def _body(positions: Codec) -> list[Rule]:
    projections = "q_proj k_proj v_proj out_proj"
    feed_forward = [Rule("fc1", UP), Rule("fc2", DOWN)]
    both = [*attention("self_attn.", projections), Rule("self_attn_layer_norm", "layer_norm_1"), *feed_forward]
    cross = [*attention("encoder_attn.", projections, "context_attn"), Rule("encoder_attn_layer_norm", "layer_norm_2")]
    return [
        *WORD_TABLES,
        Rule("^encoder.embed_positions", POSITIONS, positions),
        Rule("^encoder.layernorm_embedding", "embedding.layer_norm"),
        *within("^encoder.layers.#.", LAYER, *both, Rule("final_layer_norm", "layer_norm_2")),
        Rule("^encoder.layer_norm", "encoder.layer_norm"),
        Rule("^decoder.embed_positions", f"tgt_{POSITIONS}", positions),
        Rule("^decoder.layernorm_embedding", "tgt_embedding.layer_norm"),
        *within("^decoder.layers.#.", DECODER_LAYER, *both, *cross, Rule("final_layer_norm", "layer_norm_3")),
        Rule("^decoder.layer_norm", "decoder.layer_norm"),
    ]


BART = Family(
    "bart",
    "Bart",
    prefix="model",
    structure=TWO_STACKS
    | dict.fromkeys(("embedding", "tgt_embedding"), ("word", "pos"))
    | {"layernorm": "standard", "layernorm_eps": 1e-5, "has_lmtarget_bias": True},
    settings={"d_model": "hidden_size", "encoder_layers": "layers_num", "decoder_layers": "decoder_layers_num"}
    | dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), "feedforward_size")
    | dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), "heads_num")
    | {"max_position_embeddings": "max_seq_length", "activation_function": "hidden_act"}
    | {"scale_embedding": "scale_embedding"},
    dropouts=("dropout", "attention_dropout"),
    required={"is_encoder_decoder": True},
    harmless=("is_decoder",),  # Each stack knows what it is.
    body=_body(unused_rows(lambda ours: 2)),
    unused=unused_word_tables,
    heads={"lm": Head("ForConditionalGeneration", _LM_HEAD)},
)

# Its sinusoids become an ordinary position table, which training may then change.
PEGASUS = dataclasses.replace(
    BART,
    model_type="pegasus",
    name="Pegasus",
    structure=BART.structure | {"layernorm_positioning": "pre", "remove_embedding_layernorm": True},
    body=_body(SAME),
)


def _read_speech(theirs: Any) -> Values:
    if theirs.pad_token_id != 1:
        raise InputError("only pad_token_id 1 can be imported, since positions are numbered from it")
    if any(taps % 2 == 0 for taps in theirs.conv_kernel_sizes):
        raise InputError("only odd conv_kernel_sizes can be imported, since an even one gives another length")
    channels = [theirs.conv_channels] * (theirs.num_conv_layers - 1) + [2 * theirs.d_model]
    return {"conv_channels": channels, "conv_kernel_sizes": list(theirs.conv_kernel_sizes)}


SPEECH_TO_TEXT = dataclasses.replace(
    BART,
    model_type="speech_to_text",
    name="Speech2Text",
    structure={"layernorm": "standard", "layernorm_positioning": "pre"}
    | {"embedding": ("speech", "sinusoidalpos"), "tgt_embedding": ("word", "sinusoidalpos"), "decoder": "transformer"}
    | {"layernorm_eps": 1e-5, "remove_embedding_layernorm": True, "exact_speech_length": True},
    settings={name: ours for name, ours in BART.settings.items() if ours not in ("max_seq_length", "scale_embedding")}
    | {"max_source_positions": "max_audio_frames", "input_feat_per_channel": "audio_feature_size"}
    | {"num_conv_layers": "conv_layers_num"},
    required={"is_encoder_decoder": True, "scale_embedding": True, "input_channels": 1},
    harmless=("max_target_positions",),  # Their sinusoids grow as needed.
    body=[Rule("^encoder.conv.conv_layers.#", "embedding.speech.conv.conv_layers.#.0"), *_body(SAME)],
    heads={"lm": Head("ForConditionalGeneration", [Rule("lm_head", LM_OUTPUT)])},
    read_more=_read_speech,
    write_more=lambda ours: {
        "conv_channels": ours.conv_channels[0],
        "conv_kernel_sizes": ours.conv_kernel_sizes,
        "pad_token_id": 1,
    },
    unused=lambda ours: [],
)
