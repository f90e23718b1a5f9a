"""BERT and its close kin: RoBERTa, XLM-RoBERTa and ALBERT."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import SAME, SEGMENTS, Codec, read_activation, unused_rows
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, Values, attention, within
from tencentpretrain.checkpoint.keys import DOWN, LAYER, POSITIONS, UP, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer

LAYER_SIZES = {
    "hidden_size": "hidden_size",
    "intermediate_size": "feedforward_size",
    "num_hidden_layers": "layers_num",
    "num_attention_heads": "heads_num",
}
SIZES = LAYER_SIZES | {"max_position_embeddings": "max_seq_length"}
SETTINGS = SIZES | {"hidden_act": "hidden_act", "layer_norm_eps": "layernorm_eps"}
BIDIRECTIONAL = {"is_causal": False}
TOKEN_HEADS = {
    "ner": Head("ForTokenClassification", [Rule("classifier", "output_layer")]),
    "cmrc": Head("ForQuestionAnswering", [Rule("qa_outputs", "output_layer")]),
}


def embeddings(positions: Codec = SAME) -> list[Rule]:
    """Return the rules of BERT's embeddings, of which a model need not have all."""
    return [
        Rule("^embeddings.word_embeddings", WORDS),
        Rule("^embeddings.position_embeddings", POSITIONS, positions),
        Rule("^embeddings.token_type_embeddings", "embedding.seg.embedding", SEGMENTS),
        Rule("^embeddings.LayerNorm", "embedding.layer_norm"),
    ]


def mlm_head(prefix: str, dense: str, norm: str, output: str, bias: str | None = None) -> Head:
    """Build the masked-word head from their names below `prefix`. `bias` is a second name of the output's bias."""
    rules = [Rule(dense, "linear_1"), Rule(norm, "layer_norm"), Rule(output, "linear_2")]
    if bias:
        rules.append(Rule(bias, "linear_2.bias"))
    return Head("ForMaskedLM", within(prefix, "target.mlm.", *rules))


def classifier_head(dense: str, output: str, *more: Rule) -> Head:
    """Build the sequence classifier from their names for its two layers."""
    return Head("ForSequenceClassification", [Rule(dense, "output_layer_1"), Rule(output, "output_layer_2"), *more])


def _pair_head(dense: str, output: str) -> Head:
    return Head("ForPreTraining", [Rule(dense, "target.sp.linear_1"), Rule(output, "target.sp.linear_2")])


def layers(
    projections: str = "self.query self.key self.value output.dense", norm: str = "attention.output.LayerNorm"
) -> list[Rule]:
    """Return the rules of BERT's layers, given their names for the attention's projections and for its norm."""
    return within(
        "^encoder.layer.#.",
        LAYER,
        *attention("attention.", projections),
        Rule(norm, "layer_norm_1"),
        Rule("intermediate.dense", UP),
        Rule("output.dense", DOWN),
        Rule("output.LayerNorm", "layer_norm_2"),
    )


BERT = Family(
    "bert",
    "Bert",
    prefix="bert",
    structure={"embedding": ("word", "pos", "seg"), "layernorm": "standard"},
    settings=SETTINGS | {"type_vocab_size": "segments_num"},
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    required={"is_decoder": False, "position_embedding_type": "absolute"},
    harmless_values=BIDIRECTIONAL,
    body=[*embeddings(), *layers()],
    heads={
        "sp": _pair_head("^pooler.dense", "cls.seq_relationship"),
        "mlm": mlm_head("cls.predictions.", "transform.dense", "transform.LayerNorm", "decoder", "bias"),
        "classifier": classifier_head("^pooler.dense", "classifier"),
        **TOKEN_HEADS,
    },
    pooler="^pooler.dense",
)


def read_gelu_head(theirs: Any) -> Values:
    """Return our settings for a masked-word head that has GELU whatever the config says."""
    return {} if read_activation(theirs.hidden_act, "hidden_act") == "gelu" else {"mlm_act": "gelu"}


def _read_roberta(theirs: Any) -> Values:
    if theirs.pad_token_id is None or theirs.pad_token_id < 0:
        raise InputError(f"pad_token_id {theirs.pad_token_id} cannot be imported, since positions are numbered from it")
    return {"max_seq_length": theirs.max_position_embeddings - theirs.pad_token_id - 1, **read_gelu_head(theirs)}


def _check_padding(theirs: Any, ours: ModelConfig, tokenizer: Tokenizer) -> None:
    if theirs.pad_token_id in tokenizer.frame([[]], ours.max_seq_length).ids:
        raise InputError(
            f"pad_token_id {theirs.pad_token_id} cannot be imported: the tokenizer puts that id into every text, "
            "and transformers gives it no position"
        )


# RoBERTa numbers its positions from one past the id of PAD.
ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    name="Roberta",
    prefix="roberta",
    body=[*embeddings(unused_rows(lambda ours: ours.pad_id + 1)), *layers()],
    heads={
        "mlm": mlm_head("lm_head.", "dense", "layer_norm", "decoder", "bias"),
        "classifier": classifier_head("classifier.dense", "classifier.out_proj"),
        **TOKEN_HEADS,
    },
    read_more=_read_roberta,
    check_tokenizer=_check_padding,
    write_more=lambda ours: {"max_position_embeddings": ours.max_seq_length + ours.pad_id + 1},
)

XLM_ROBERTA = dataclasses.replace(ROBERTA, model_type="xlm-roberta", name="XLMRoberta")


def _read_albert(theirs: Any) -> Values:
    if "AlbertForPreTraining" in (theirs.architectures or ()) and theirs.num_labels != 2:
        raise InputError(f"a sentence-order head with num_labels (id2label) {theirs.num_labels} cannot be imported")
    return {}


ALBERT = dataclasses.replace(
    BERT,
    model_type="albert",
    name="Albert",
    prefix="albert",
    structure=BERT.structure | {"factorized_embedding_parameterization": True, "parameter_sharing": True},
    settings={**BERT.settings, "embedding_size": "emb_size"},
    required={"num_hidden_groups": 1, "inner_group_num": 1, "position_embedding_type": "absolute"},
    body=[
        *embeddings(),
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
        "mlm": mlm_head("predictions.", "dense", "LayerNorm", "decoder", "bias"),
        "classifier": classifier_head("^pooler", "classifier"),
        **TOKEN_HEADS,
    },
    read_more=_read_albert,
    pooler="^pooler",
)
