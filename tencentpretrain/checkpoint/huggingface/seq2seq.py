"""The encoder-decoder families."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import ONE_ROW, SAME, Codec, unused_rows
from tencentpretrain.checkpoint.huggingface.family import (
    DECODER_LAYER,
    DOWN,
    GATE,
    LAYER,
    LM_OUTPUT,
    POSITIONS,
    UP,
    WORDS,
    Family,
    Head,
    Rule,
    Values,
    attention,
    read_activation,
    within,
    write_activation,
)
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention import head_size_of

_TWO_STACKS = {"decoder": "transformer", "share_embedding": True}
# A tied model stores only `shared`. An untied one reads the other two.
_WORD_TABLES = [
    Rule("^encoder.embed_tokens", WORDS),
    Rule("^decoder.embed_tokens", f"tgt_{WORDS}"),
    Rule("^shared", WORDS),
]
_RELATIVE = "block.0.layer.0.SelfAttention.relative_attention_bias"


def _t5_feed_forward(number: int) -> list[Rule]:
    """Only one of `wi` and `wi_1` exists, as the model is gated or not."""
    linear = [Rule("wi", UP), Rule("wi_0", GATE), Rule("wi_1", UP), Rule("wo", DOWN)]
    norm = Rule(f"layer.{number}.layer_norm", f"layer_norm_{number + 1}")
    return [norm, *within(f"layer.{number}.DenseReluDense.", "", *linear)]


def _read_t5(theirs: Any) -> Values:
    return {
        "feed_forward": "gated" if theirs.is_gated_act else "dense",
        "hidden_act": read_activation(theirs.dense_act_fn),
        "scale_output": getattr(theirs, "scale_decoder_outputs", theirs.tie_word_embeddings),
    }


def _write_t5(ours: ModelConfig) -> Values:
    activation, is_gated = write_activation(ours.hidden_act), ours.feed_forward == "gated"
    # Their gated-gelu means the tanh form, and tie_word_embeddings also says whether the output is scaled.
    kind = f"gated-{activation}".replace("gelu_new", "gelu") if is_gated else activation
    return {"feed_forward_proj": kind, "d_kv": head_size_of(ours), "tie_word_embeddings": ours.scale_output}


_T5_ATTENTION = [Rule("layer.0.layer_norm", "layer_norm_1"), *attention("layer.0.SelfAttention.", "q k v o")]

T5 = Family(
    "t5",
    "T5",
    prefix="",
    structure=_TWO_STACKS
    | {"layernorm": "t5", "layernorm_positioning": "pre", "relative_position_embedding": True}
    | {"remove_attention_scale": True, "remove_embedding_layernorm": True, "remove_transformer_bias": True},
    settings={
        "d_model": "hidden_size",
        "d_ff": "feedforward_size",
        "d_kv": "attention_head_size",
        "num_heads": "heads_num",
    }
    | {"num_layers": "layers_num", "num_decoder_layers": "decoder_layers_num"}
    | {"relative_attention_num_buckets": "relative_attention_buckets_num"},
    dropouts=("dropout_rate",),
    required={"relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6, "is_encoder_decoder": True},
    body=[
        *_WORD_TABLES,
        Rule(f"encoder.{_RELATIVE}", "encoder.relative_pos_emb.relative_attention_bias"),
        *within("encoder.block.#.", LAYER, *_T5_ATTENTION, *_t5_feed_forward(1)),
        Rule("encoder.final_layer_norm", "encoder.layer_norm"),
        Rule(f"decoder.{_RELATIVE}", "decoder.self_pos_emb.relative_attention_bias"),
        *within(
            "decoder.block.#.",
            DECODER_LAYER,
            *_T5_ATTENTION,
            Rule("layer.1.layer_norm", "layer_norm_2"),
            *attention("layer.1.EncDecAttention.", "q k v o", "context_attn"),
            *_t5_feed_forward(2),
        ),
        Rule("decoder.final_layer_norm", "decoder.layer_norm"),
    ],
    heads={"lm": Head("ForConditionalGeneration", [Rule("lm_head", LM_OUTPUT)])},
    read_more=_read_t5,
    write_more=_write_t5,
    unused=lambda ours: [".wi." if ours.feed_forward == "gated" else ".wi_1.", *[".embed_tokens."] * ours.tie_weights],
)


def bart_body(positions: Codec) -> list[Rule]:
    projections = "q_proj k_proj v_proj out_proj"
    both = [
        *attention("self_attn.", projections),
        Rule("self_attn_layer_norm", "layer_norm_1"),
        Rule("fc1", UP),
        Rule("fc2", DOWN),
    ]
    cross = [*attention("encoder_attn.", projections, "context_attn"), Rule("encoder_attn_layer_norm", "layer_norm_2")]
    return [
        *_WORD_TABLES,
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
    structure=_TWO_STACKS
    | dict.fromkeys(("embedding", "tgt_embedding"), ("word", "pos"))
    | {"layernorm": "standard", "layernorm_eps": 1e-5, "has_lmtarget_bias": True},
    settings={"d_model": "hidden_size", "encoder_layers": "layers_num", "decoder_layers": "decoder_layers_num"}
    | dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), "feedforward_size")
    | dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), "heads_num")
    | {"max_position_embeddings": "max_seq_length", "activation_function": "hidden_act"}
    | {"scale_embedding": "scale_embedding"},
    dropouts=("dropout", "attention_dropout"),
    required={"is_encoder_decoder": True},
    body=bart_body(unused_rows(lambda ours: 2)),
    unused=lambda ours: [".embed_tokens."] * ours.tie_weights,
    heads={
        "lm": Head(
            "ForConditionalGeneration",
            [Rule("lm_head.weight", f"{LM_OUTPUT}.weight"), Rule("final_logits_bias", f"{LM_OUTPUT}.bias", ONE_ROW)],
        )
    },
)

# Its sinusoids become an ordinary position table, which training may then change.
PEGASUS = dataclasses.replace(
    BART,
    model_type="pegasus",
    name="Pegasus",
    structure=BART.structure | {"layernorm_positioning": "pre", "remove_embedding_layernorm": True},
    body=bart_body(SAME),
)
