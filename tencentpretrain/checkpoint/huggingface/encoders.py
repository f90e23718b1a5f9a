"""The families of BERT."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import SAME, SEGMENTS, Codec, half_split, stacked, unused_rows
from tencentpretrain.checkpoint.huggingface.family import (
    ATTENDED,
    DOWN,
    GATE,
    LAYER,
    POSITIONS,
    QKV,
    UP,
    WORDS,
    Family,
    Head,
    Rule,
    Values,
    attention,
    require_equal,
    within,
)
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError

_SIZES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "feedforward_size",
    "num_hidden_layers": "layers_num",
    "num_attention_heads": "heads_num",
    "max_position_embeddings": "max_seq_length",
}
_TOKEN_HEADS = {
    "ner": Head("ForTokenClassification", [Rule("classifier", "output_layer")]),
    "cmrc": Head("ForQuestionAnswering", [Rule("qa_outputs", "output_layer")]),
}


def _embeddings(positions: Codec = SAME) -> list[Rule]:
    return within(
        "^embeddings.",
        "",
        Rule("word_embeddings", WORDS),
        Rule("position_embeddings", POSITIONS, positions),
        Rule("token_type_embeddings", "embedding.seg.embedding", SEGMENTS),
        Rule("LayerNorm", "embedding.layer_norm"),
    )


def _mlm_head(dense: str, norm: str, output: str, bias: str | None = None) -> Head:
    """transformers keeps the output's bias under two names."""
    rules = [Rule(dense, "linear_1"), Rule(norm, "layer_norm"), Rule(output, "linear_2")]
    return Head("ForMaskedLM", within("", "target.mlm.", *rules, *([Rule(bias, "linear_2.bias")] if bias else [])))


def _classifier_head(dense: str, output: str, *more: Rule) -> Head:
    return Head("ForSequenceClassification", [Rule(dense, "output_layer_1"), Rule(output, "output_layer_2"), *more])


def _pair_head(dense: str, output: str) -> Head:
    return Head("ForPreTraining", [Rule(dense, "target.sp.linear_1"), Rule(output, "target.sp.linear_2")])


_BERT_LAYERS = within(
    "^encoder.layer.#.",
    LAYER,
    *attention("attention.", "self.query self.key self.value output.dense"),
    Rule("attention.output.LayerNorm", "layer_norm_1"),
    Rule("intermediate.dense", UP),
    Rule("output.dense", DOWN),
    Rule("output.LayerNorm", "layer_norm_2"),
)

BERT = Family(
    "bert",
    "Bert",
    prefix="bert",
    structure={"embedding": ("word", "pos", "seg"), "layernorm": "standard"},
    settings=_SIZES
    | {"hidden_act": "hidden_act", "layer_norm_eps": "layernorm_eps", "type_vocab_size": "segments_num"},
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    required={"is_decoder": False, "position_embedding_type": "absolute"},
    body=[*_embeddings(), *_BERT_LAYERS],
    heads={
        "sp": _pair_head("^pooler.dense", "cls.seq_relationship"),
        "mlm": _mlm_head(
            *(f"cls.predictions.{name}" for name in ("transform.dense", "transform.LayerNorm", "decoder", "bias"))
        ),
        "classifier": _classifier_head("^pooler.dense", "classifier"),
        **_TOKEN_HEADS,
    },
    pooler="^pooler.dense",
)

# RoBERTa numbers its positions from one past the id of PAD.
ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    name="Roberta",
    prefix="roberta",
    body=[*_embeddings(unused_rows(lambda ours: ours.pad_id + 1)), *_BERT_LAYERS],
    heads={
        "mlm": _mlm_head(*(f"lm_head.{name}" for name in ("dense", "layer_norm", "decoder", "bias"))),
        "classifier": _classifier_head("classifier.dense", "classifier.out_proj"),
        **_TOKEN_HEADS,
    },
    read_more=lambda theirs: {"max_seq_length": theirs.max_position_embeddings - (theirs.pad_token_id or 0) - 1},
    write_more=lambda ours: {"max_position_embeddings": ours.max_seq_length + ours.pad_id + 1},
)

XLM_ROBERTA = dataclasses.replace(ROBERTA, model_type="xlm-roberta", name="XLMRoberta")

ALBERT = dataclasses.replace(
    BERT,
    model_type="albert",
    name="Albert",
    prefix="albert",
    structure=BERT.structure | {"factorized_embedding_parameterization": True, "parameter_sharing": True},
    settings={**BERT.settings, "embedding_size": "emb_size"},
    required={"num_hidden_groups": 1, "inner_group_num": 1, "position_embedding_type": "absolute"},
    body=[
        *_embeddings(),
        Rule("^encoder.embedding_hidden_mapping_in", "encoder.linear"),
        *within(
            "^encoder.albert_layer_groups.0.albert_layers.0.",
            "encoder.transformer.",
            *attention("attention.", "query key value dense"),
            Rule("attention.LayerNorm", "layer_norm_1"),
            Rule("ffn", UP),
            Rule("ffn_output", DOWN),
            Rule("full_layer_layer_norm", "layer_norm_2"),
        ),
    ],
    heads={
        "sp": _pair_head("^pooler", "sop_classifier.classifier"),
        "mlm": _mlm_head(*(f"predictions.{name}" for name in ("dense", "LayerNorm", "decoder", "bias"))),
        "classifier": _classifier_head("^pooler", "classifier"),
        **_TOKEN_HEADS,
    },
    pooler="^pooler",
)


def _layer_types(depth: int, every: int) -> list[str]:
    return ["sliding_attention" if number % every else "full_attention" for number in range(depth)]


def _read_modernbert(theirs: Any) -> Values:
    types, ropes = list(theirs.layer_types), theirs.rope_parameters
    every = [*types, "full_attention"].index("full_attention", 1)
    if types != _layer_types(len(types), every) or any(rope["rope_type"] != "default" for rope in ropes.values()):
        raise InputError("layer_types that do not repeat, and scaled rope_parameters, cannot be imported")
    require_equal(theirs, "attention_bias", "mlp_bias")
    require_equal(theirs, "norm_bias", "classifier_bias")
    return {
        "layernorm": "standard" if theirs.norm_bias else "standard_no_bias",
        "remove_transformer_bias": not theirs.attention_bias,
        "local_attention_window": theirs.local_attention // 2,
        "global_attention_every": every,
        "rotary_base": ropes["full_attention"]["rope_theta"],
        "local_rotary_base": ropes.get("sliding_attention", ropes["full_attention"])["rope_theta"],
        "pooling": "mean" if theirs.classifier_pooling == "mean" else "first",
    }


def _write_modernbert(ours: ModelConfig) -> Values:
    has_window = ours.local_attention_window is not None
    return {
        **dict.fromkeys(("norm_bias", "classifier_bias"), ours.layernorm == "standard"),
        **dict.fromkeys(("attention_bias", "mlp_bias"), not ours.remove_transformer_bias),
        **dict.fromkeys(("cls_token_id", "sep_token_id")),  # Unused, and their defaults belong to one vocabulary.
        "local_attention": 2 * (ours.local_attention_window or 0),
        "global_attn_every_n_layers": ours.global_attention_every if has_window else 1,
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
    settings=_SIZES
    | {"hidden_activation": "hidden_act", "classifier_activation": "hidden_act", "norm_eps": "layernorm_eps"},
    dropouts=("mlp_dropout", "attention_dropout", "embedding_dropout"),
    required={"decoder_bias": True},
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
        "mlm": _mlm_head("head.dense", "head.norm", "decoder"),
        "classifier": _classifier_head("head.dense", "classifier", Rule("head.norm", "output_layer_norm")),
    },
    read_more=_read_modernbert,
    write_more=_write_modernbert,
)
