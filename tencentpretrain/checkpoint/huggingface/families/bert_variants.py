"""Encoders that change little of BERT: DistilBERT, ELECTRA and MPNet."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import Codec, unused_rows
from tencentpretrain.checkpoint.huggingface.families import bert
from tencentpretrain.checkpoint.huggingface.family import Family, Rule, Values, attention, within
from tencentpretrain.checkpoint.keys import DOWN, LAYER, UP
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import scale_of

DISTILBERT = Family(
    "distilbert",
    "DistilBert",
    prefix="distilbert",
    structure={"embedding": ("word", "pos"), "layernorm": "standard", "layernorm_eps": 1e-12, "cls_head": "relu"},
    settings={"dim": "hidden_size", "hidden_dim": "feedforward_size", "n_layers": "layers_num", "n_heads": "heads_num"}
    | {"max_position_embeddings": "max_seq_length", "activation": "hidden_act"},
    dropouts=("dropout", "attention_dropout"),
    harmless=("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds"),  # Sinusoids are stored as a table.
    harmless_values=bert.BIDIRECTIONAL,
    body=[
        *bert.embeddings(),
        *within(
            "^transformer.layer.#.",
            LAYER,
            *attention("attention.", "q_lin k_lin v_lin out_lin"),
            Rule("sa_layer_norm", "layer_norm_1"),
            Rule("ffn.lin1", UP),
            Rule("ffn.lin2", DOWN),
            Rule("output_layer_norm", "layer_norm_2"),
        ),
    ],
    heads={
        "mlm": bert.mlm_head("vocab_", "transform", "layer_norm", "projector"),
        "classifier": bert.classifier_head("pre_classifier", "classifier"),
        **bert.TOKEN_HEADS,
    },
)


def _read_electra(theirs: Any) -> Values:
    is_narrow = theirs.embedding_size != theirs.hidden_size
    return {"factorized_embedding_parameterization": is_narrow, **bert.read_gelu_head(theirs)}


ELECTRA = dataclasses.replace(
    bert.BERT,
    model_type="electra",
    name="Electra",
    prefix="electra",
    structure=bert.BERT.structure | {"cls_head": "gelu"},
    settings={**bert.BERT.settings, "embedding_size": "emb_size"},
    # Only their multiple-choice head reads these.
    harmless=("summary_type", "summary_use_proj", "summary_activation", "summary_last_dropout"),
    body=[*bert.BERT.body, Rule("^embeddings_project", "encoder.linear")],
    heads={
        "mlm": bert.mlm_head("generator_", "predictions.dense", "predictions.LayerNorm", "lm_head"),
        "classifier": bert.classifier_head("classifier.dense", "classifier.out_proj"),
        **bert.TOKEN_HEADS,
    },
    read_more=_read_electra,
    pooler=None,
)

# We scale this bias together with the scores, and they add it afterwards.
_UNSCALED = Codec(lambda table, ours: [table / scale_of(ours)], lambda parts, ours: parts[0] * scale_of(ours))


def _read_mpnet(theirs: Any) -> Values:
    if theirs.pad_token_id != 1:
        raise InputError(f"pad_token_id {theirs.pad_token_id} cannot be imported, since positions are numbered from 1")
    return bert.ROBERTA.read_more(theirs)


MPNET = dataclasses.replace(
    bert.ROBERTA,
    model_type="mpnet",
    name="MPNet",
    prefix="mpnet",
    structure={"embedding": ("word", "pos"), "layernorm": "standard", "relative_position_embedding": True},
    settings=bert.SETTINGS,
    required={"relative_attention_num_buckets": 32},  # Their code uses that many, whatever the key says.
    body=[
        *bert.embeddings(unused_rows(lambda _: 2)),
        *bert.layers("attn.q attn.k attn.v attn.o", "attention.LayerNorm"),
        Rule("^encoder.relative_attention_bias", "encoder.relative_pos_emb.relative_attention_bias", _UNSCALED),
    ],
    read_more=_read_mpnet,
)
