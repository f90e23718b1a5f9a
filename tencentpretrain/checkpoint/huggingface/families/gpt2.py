"""GPT-2 and BLOOM, the decoder-only families with query, key and value in one matrix."""

from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.huggingface.codecs import Codec, transposed
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, Values, within
from tencentpretrain.checkpoint.keys import ATTENDED, DOWN, LAYER, LM_OUTPUT, POSITIONS, QKV, UP, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of
from tencentpretrain.tokenizers import Tokenizer

CAUSAL = {"mask": "causal", "layernorm_positioning": "pre", "pooling": "last", "cls_head": "linear"}
CAUSAL_HEADS = {
    "lm": Head("ForCausalLM", [Rule("lm_head", LM_OUTPUT)]),
    "classifier": Head("ForSequenceClassification", [Rule("score", "output_layer_2")]),
}
_STACK = {"n_layer": "layers_num", "n_head": "heads_num"}
# These describe the multiple-choice head, which is left out.
_OF_THE_SUMMARY = ("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels")


def read_mask(theirs: Any) -> Values:
    """Return our mask for a decoder-only model, which `is_causal: false` turns into an encoder."""
    is_causal = getattr(theirs, "is_causal", True)
    if not isinstance(is_causal, bool):
        raise InputError(f"is_causal {is_causal!r} cannot be imported, only true or false")
    return {"mask": "causal" if is_causal else "fully_visible"}


def write_mask(ours: ModelConfig) -> Values:
    """Return the key that makes their decoder-only model read both ways, if ours does."""
    return {"is_causal": False} if ours.mask == "fully_visible" else {}


def check_last_token(theirs: Any, ours: ModelConfig, tokenizer: Tokenizer) -> None:
    """Refuse a classifier whose texts end in PAD: theirs reads the last token that is not PAD, and ours the last."""
    framed = tokenizer.frame([[-1]], ours.max_seq_length).ids  # No token has the id -1.
    if "classifier" in ours.target and framed[-1] == ours.pad_id == theirs.pad_token_id:
        raise InputError(
            f"pad_token_id {theirs.pad_token_id} cannot be imported: the tokenizer ends every text with that id, "
            "which transformers' classifier then skips"
        )


GPT2 = Family(
    "gpt2",
    "GPT2",
    prefix="transformer",
    structure=CAUSAL | {"embedding": ("word", "pos"), "layernorm": "standard", "remove_embedding_layernorm": True},
    settings={"n_embd": "hidden_size", "n_inner": "feedforward_size", **_STACK}
    | {"n_positions": "max_seq_length", "activation_function": "hidden_act", "layer_norm_epsilon": "layernorm_eps"},
    dropouts=("resid_pdrop", "embd_pdrop", "attn_pdrop"),
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    harmless=("reorder_and_upcast_attn", "summary_first_dropout", *_OF_THE_SUMMARY),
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
    heads=CAUSAL_HEADS | {"lm": CAUSAL_HEADS["lm"]._replace(architecture="LMHeadModel")},
    read_more=lambda theirs: {"feedforward_size": theirs.n_inner or 4 * theirs.n_embd} | read_mask(theirs),
    write_more=write_mask,
    check_tokenizer=check_last_token,
)


def _split_by_head(tensor: Tensor, config: ModelConfig) -> list[Tensor]:
    """Separate the queries, keys and values, which BLOOM keeps together for each head."""
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (-1, 3, head_size_of(config))).unbind(1)]


def _join_by_head(parts: list[Tensor], config: ModelConfig) -> Tensor:
    return torch.stack([part.unflatten(0, (-1, head_size_of(config))) for part in parts], 1).flatten(0, 2)


def _read_bloom(theirs: Any) -> Values:
    if theirs.slow_but_exact and theirs.pretraining_tp > 1:
        raise InputError(
            "slow_but_exact with a pretraining_tp above 1 cannot be imported: transformers then skips two biases "
            "in each layer; set it to false"
        )
    return {"feedforward_size": 4 * theirs.hidden_size}


BLOOM = Family(
    "bloom",
    "Bloom",
    prefix="transformer",
    structure=CAUSAL | {"layernorm": "standard", "alibi_position_embedding": True, "hidden_act": "gelu_fast"},
    settings={"hidden_size": "hidden_size", **_STACK, "layer_norm_epsilon": "layernorm_eps"},
    dropouts=("hidden_dropout", "attention_dropout"),
    required={"apply_residual_connection_post_layernorm": False},
    harmless=("pretraining_tp",),
    harmless_values={"is_causal": True},
    body=[
        Rule("^word_embeddings", WORDS),
        Rule("^word_embeddings_layernorm", "embedding.layer_norm"),
        *within(
            "^h.#.",
            LAYER,
            Rule("input_layernorm", "layer_norm_1"),
            Rule("self_attention.query_key_value", QKV, Codec(_split_by_head, _join_by_head)),
            Rule("self_attention.dense", ATTENDED),
            Rule("post_attention_layernorm", "layer_norm_2"),
            Rule("mlp.dense_h_to_4h", UP),
            Rule("mlp.dense_4h_to_h", DOWN),
        ),
        Rule("^ln_f", "encoder.layer_norm"),
    ],
    heads=CAUSAL_HEADS,
    read_more=_read_bloom,
    check_tokenizer=check_last_token,
)
