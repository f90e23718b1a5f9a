"""ModernBERT: rotary positions, gated layers, and attention that is local in most of them."""

from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import half_split, stacked
from tencentpretrain.checkpoint.huggingface.families.bert import BIDIRECTIONAL, SIZES, classifier_head, mlm_head
from tencentpretrain.checkpoint.huggingface.family import Family, Rule, Values, require_equal, within
from tencentpretrain.checkpoint.huggingface.windows import read_layer_types, write_layer_types
from tencentpretrain.checkpoint.keys import ATTENDED, DOWN, GATE, LAYER, QKV, UP, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


def _read_modernbert(theirs: Any) -> Values:
    ropes = theirs.rope_parameters
    if any(rope["rope_type"] != "default" for rope in ropes.values()):
        raise InputError("scaled rope_parameters (rope_scaling) cannot be imported")
    require_equal(theirs, "attention_bias", "mlp_bias")
    require_equal(theirs, "norm_bias", "classifier_bias")
    return {
        "layernorm": "standard" if theirs.norm_bias else "standard_no_bias",
        "remove_transformer_bias": not theirs.attention_bias,
        "local_attention_window": theirs.local_attention // 2,
        **read_layer_types(theirs.layer_types),
        "rotary_base": ropes["full_attention"]["rope_theta"],
        "local_rotary_base": ropes.get("sliding_attention", ropes["full_attention"])["rope_theta"],
        "pooling": "mean" if theirs.classifier_pooling == "mean" else "first",
    }


def _write_modernbert(ours: ModelConfig) -> Values:
    types = write_layer_types(ours)
    every = read_layer_types(types).get("global_attention_every")  # Older versions of transformers read only this.
    return {
        **dict.fromkeys(("norm_bias", "classifier_bias"), ours.layernorm == "standard"),
        **dict.fromkeys(("attention_bias", "mlp_bias"), not ours.remove_transformer_bias),
        **dict.fromkeys(("cls_token_id", "sep_token_id")),  # Unused, and their defaults belong to one vocabulary.
        "local_attention": 2 * (ours.local_attention_window or 0),
        **({"global_attn_every_n_layers": every} if every else {"layer_types": types}),
        "global_rope_theta": ours.rotary_base,
        "local_rope_theta": ours.local_rotary_base or ours.rotary_base,
        "classifier_pooling": "mean" if ours.pooling == "mean" else "cls",
    }


MODERNBERT = Family(
    "modernbert",
    "ModernBert",
    prefix="model",
    structure={"layernorm_positioning": "pre", "feed_forward": "gated", "cls_head": "norm"}
    | {"rotary_position_embedding": True, "remove_first_layernorm": True},
    settings=SIZES
    | {"hidden_activation": "hidden_act", "classifier_activation": "hidden_act", "norm_eps": "layernorm_eps"},
    dropouts=("mlp_dropout", "attention_dropout", "embedding_dropout"),
    required={"decoder_bias": True},
    harmless=("deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index"),
    harmless_values=BIDIRECTIONAL,
    body=[
        Rule("^embeddings.tok_embeddings", WORDS),
        Rule("^embeddings.norm", "embedding.layer_norm"),
        *within(
            "^layers.#.",
            LAYER,
            Rule("attn_norm", "layer_norm_1"),
            Rule("attn.Wqkv", QKV, half_split(3)),
            Rule("attn.Wo", ATTENDED),
            Rule("mlp_norm", "layer_norm_2"),
            Rule("mlp.Wi", (GATE, UP), stacked(2)),
            Rule("mlp.Wo", DOWN),
        ),
        Rule("^final_norm", "encoder.layer_norm"),
    ],
    heads={
        "mlm": mlm_head("", "head.dense", "head.norm", "decoder"),
        "classifier": classifier_head("head.dense", "classifier", Rule("head.norm", "output_layer_norm")),
    },
    read_more=_read_modernbert,
    write_more=_write_modernbert,
)
