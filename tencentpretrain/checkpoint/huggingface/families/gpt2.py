"""GPT-2 and BLOOM, the decoder-only families with query, key and value in one matrix."""

import torch
from torch import Tensor

from tencentpretrain.checkpoint.huggingface.codecs import Codec, transposed
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, within
from tencentpretrain.checkpoint.keys import ATTENDED, DOWN, LAYER, LM_OUTPUT, POSITIONS, QKV, UP, WORDS
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention import head_size_of

CAUSAL = {"mask": "causal", "layernorm_positioning": "pre", "pooling": "last", "cls_head": "linear"}
CAUSAL_HEADS = {
    "lm": Head("ForCausalLM", [Rule("lm_head", LM_OUTPUT)]),
    "classifier": Head("ForSequenceClassification", [Rule("score", "output_layer_2")]),
}
_STACK = {"n_layer": "layers_num", "n_head": "heads_num"}

GPT2 = Family(
    "gpt2",
    "GPT2",
    prefix="transformer",
    structure=CAUSAL | {"embedding": ("word", "pos"), "layernorm": "standard", "remove_embedding_layernorm": True},
    settings={"n_embd": "hidden_size", "n_inner": "feedforward_size", **_STACK}
    | {"n_positions": "max_seq_length", "activation_function": "hidden_act", "layer_norm_epsilon": "layernorm_eps"},
    dropouts=("resid_pdrop", "embd_pdrop", "attn_pdrop"),
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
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
    read_more=lambda theirs: {"feedforward_size": theirs.n_inner or 4 * theirs.n_embd},
)


def _split_by_head(tensor: Tensor, config: ModelConfig) -> list[Tensor]:
    """Separate the queries, keys and values, which BLOOM keeps together for each head."""
    return [part.flatten(0, 1) for part in tensor.unflatten(0, (-1, 3, head_size_of(config))).unbind(1)]


def _join_by_head(parts: list[Tensor], config: ModelConfig) -> Tensor:
    return torch.stack([part.unflatten(0, (-1, head_size_of(config))) for part in parts], 1).flatten(0, 2)


BLOOM = Family(
    "bloom",
    "Bloom",
    prefix="transformer",
    structure=CAUSAL | {"layernorm": "standard", "alibi_position_embedding": True, "hidden_act": "gelu_fast"},
    settings={"hidden_size": "hidden_size", **_STACK, "layer_norm_epsilon": "layernorm_eps"},
    dropouts=("hidden_dropout", "attention_dropout"),
    required={"apply_residual_connection_post_layernorm": False},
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
    read_more=lambda theirs: {"feedforward_size": 4 * theirs.hidden_size},
)
