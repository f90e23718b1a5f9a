"""T5, with the plain feed-forward layers of version 1.0 or the gated ones of 1.1."""

from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import read_activation, write_activation
from tencentpretrain.checkpoint.huggingface.families.bart import TWO_STACKS, WORD_TABLES, unused_word_tables
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, Values, attention, within
from tencentpretrain.checkpoint.keys import DECODER_LAYER, DOWN, GATE, LAYER, LM_OUTPUT, UP
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of

_RELATIVE = "block.0.layer.0.SelfAttention.relative_attention_bias"
_ENCODER_ONLY = "T5EncoderModel"


def _t5_feed_forward(number: int) -> list[Rule]:
    """Return the rules of both forms; only one of `wi` and `wi_1` exists, as the model is gated or not."""
    linear = [Rule("wi", UP), Rule("wi_0", GATE), Rule("wi_1", UP), Rule("wo", DOWN)]
    norm = Rule(f"layer.{number}.layer_norm", f"layer_norm_{number + 1}")
    return [norm, *within(f"layer.{number}.DenseReluDense.", "", *linear)]


def _read_t5(theirs: Any) -> Values:
    ours = {
        "feed_forward": "gated" if theirs.is_gated_act else "dense",
        "hidden_act": read_activation(theirs.dense_act_fn, "feed_forward_proj or dense_act_fn"),
        "scale_output": getattr(theirs, "scale_decoder_outputs", theirs.tie_word_embeddings),
    }
    if _ENCODER_ONLY in (theirs.architectures or ()):
        # The t5 and rms norms are one, and an export without a decoder says rms.
        return ours | {"decoder": None, "share_embedding": False, "decoder_layers_num": None, "layernorm": "rms"}
    if not theirs.is_encoder_decoder:
        raise InputError(f"is_encoder_decoder False can be imported only for a {_ENCODER_ONLY}")
    return ours


def _write_t5(ours: ModelConfig) -> Values:
    activation, is_gated = write_activation(ours.hidden_act), ours.feed_forward == "gated"
    # Their gated-gelu means the tanh form, and tie_word_embeddings also says whether the output is scaled.
    kind = f"gated-{activation}".replace("gelu_new", "gelu") if is_gated else activation
    theirs = {"feed_forward_proj": kind, "d_kv": head_size_of(ours), "tie_word_embeddings": ours.scale_output}
    if not ours.decoder and not ours.target:
        theirs |= {"architectures": [_ENCODER_ONLY], "is_encoder_decoder": False}
    return theirs


_T5_ATTENTION = [Rule("layer.0.layer_norm", "layer_norm_1"), *attention("layer.0.SelfAttention.", "q k v o")]

T5 = Family(
    "t5",
    "T5",
    prefix="",
    structure=TWO_STACKS
    | {"layernorm": "t5", "layernorm_positioning": "pre", "relative_position_embedding": True}
    | {"remove_attention_scale": True, "remove_embedding_layernorm": True, "remove_transformer_bias": True},
    settings={"d_model": "hidden_size", "d_ff": "feedforward_size", "d_kv": "attention_head_size"}
    | {"num_heads": "heads_num", "num_layers": "layers_num", "num_decoder_layers": "decoder_layers_num"}
    | {"relative_attention_num_buckets": "relative_attention_buckets_num"},
    dropouts=("dropout_rate",),
    required={"relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6},
    harmless=("feed_forward_proj",),  # Their class turns it into the two keys that are read.
    body=[
        *WORD_TABLES,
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
    unused=lambda ours: [".wi." if ours.feed_forward == "gated" else ".wi_1.", *unused_word_tables(ours)],
)
