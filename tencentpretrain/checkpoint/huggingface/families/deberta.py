"""DeBERTa's versions 2 and 3, which share a model_type."""

from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import read_activation, write_activation
from tencentpretrain.checkpoint.huggingface.families import bert
from tencentpretrain.checkpoint.huggingface.family import Family, Rule, Values, require_equal, within
from tencentpretrain.checkpoint.keys import LAYER
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError

_POOLER_ACTS = ("gelu", "tanh", "relu")


def _read_deberta(theirs: Any) -> Values:
    require_equal(theirs, "pooler_hidden_size", "hidden_size")
    if getattr(theirs, "embedding_size", theirs.hidden_size) != theirs.hidden_size:
        raise InputError("an embedding_size other than hidden_size cannot be imported")
    if theirs.pooler_hidden_act not in _POOLER_ACTS:
        raise InputError(f"pooler_hidden_act {theirs.pooler_hidden_act!r} cannot be imported")
    if not theirs.legacy and "DebertaV2ForMaskedLM" in (theirs.architectures or ()):
        raise InputError("a masked-word head with legacy false cannot be imported")
    ours: Values = {"embedding": ["word"], "cls_head": theirs.pooler_hidden_act}
    if theirs.position_biased_input:
        ours["embedding"].append("pos")
    if theirs.type_vocab_size > 0:
        ours["embedding"].append("seg")
        ours["segments_num"] = theirs.type_vocab_size
    if (head_size := getattr(theirs, "attention_head_size", None)) not in (None, _head_size(theirs)):
        raise InputError(f"attention_head_size {head_size} cannot be imported, since the heads must fill hidden_size")
    return ours | _read_distances(theirs) | _read_convolution(theirs)


def _head_size(theirs: Any) -> int:
    return theirs.hidden_size // theirs.num_attention_heads


def _read_distances(theirs: Any) -> Values:
    terms = [term for term in ("c2p", "p2c") if term in (theirs.pos_att_type or ())]
    is_relative, span = theirs.relative_attention, theirs.max_relative_positions
    if terms and not is_relative:
        raise InputError("pos_att_type without relative_attention cannot be imported")
    if not terms:
        return {}
    return {
        "disentangled_attention": terms,
        "disentangled_span": span if span > 0 else theirs.max_position_embeddings,
        "disentangled_buckets_num": max(0, getattr(theirs, "position_buckets", 0)),
        "has_disentangled_layernorm": "layer_norm" in getattr(theirs, "norm_rel_ebd", "none").lower(),
        "has_disentangled_projections": not getattr(theirs, "share_att_key", False),
    }


def _read_convolution(theirs: Any) -> Values:
    if (size := getattr(theirs, "conv_kernel_size", 0)) <= 0:
        return {}
    if getattr(theirs, "conv_groups", 1) != 1:
        raise InputError(f"conv_groups {theirs.conv_groups} cannot be imported")
    return {"input_conv_size": size, "input_conv_act": read_activation(getattr(theirs, "conv_act", "tanh"), "conv_act")}


def _write_deberta(ours: ModelConfig) -> Values:
    theirs: Values = {
        "position_biased_input": "pos" in ours.embedding,
        "type_vocab_size": ours.segments_num if "seg" in ours.embedding else 0,
        "pooler_hidden_act": ours.cls_head if ours.cls_head in _POOLER_ACTS else "gelu",
    }
    if ours.disentangled_attention:
        theirs |= {
            "relative_attention": True,
            "pos_att_type": list(ours.disentangled_attention),
            "max_relative_positions": ours.disentangled_span,
            "position_buckets": ours.disentangled_buckets_num or -1,
            "norm_rel_ebd": "layer_norm" if ours.has_disentangled_layernorm else "none",
            "share_att_key": not ours.has_disentangled_projections,
        }
    if ours.input_conv_size:
        theirs |= {"conv_kernel_size": ours.input_conv_size, "conv_act": write_activation(ours.input_conv_act)}
    return theirs


DEBERTA = Family(
    "deberta-v2",
    "DebertaV2",
    prefix="deberta",
    structure={"layernorm": "standard"},
    settings=bert.SETTINGS,
    dropouts=bert.BERT.dropouts,
    harmless=("pooler_dropout",),
    harmless_values=bert.BIDIRECTIONAL,
    body=[
        *bert.embeddings(),
        *bert.layers("self.query_proj self.key_proj self.value_proj output.dense"),
        *within(
            "^encoder.layer.#.attention.self.",
            f"{LAYER}self_attn.distance_layers.",
            Rule("pos_key_proj", "c2p"),
            Rule("pos_query_proj", "p2c"),
        ),
        *within(
            "^encoder.",
            "encoder.",
            Rule("rel_embeddings", "distances.embedding"),
            Rule("LayerNorm", "distances.layer_norm"),
            Rule("conv.conv", "input_conv.convolution"),
            Rule("conv.LayerNorm", "input_conv.layer_norm"),
        ),
    ],
    heads={
        "mlm": bert.BERT.heads["mlm"],
        "classifier": bert.classifier_head("pooler.dense", "classifier"),
        **bert.TOKEN_HEADS,
    },
    read_more=_read_deberta,
    write_more=_write_deberta,
)
