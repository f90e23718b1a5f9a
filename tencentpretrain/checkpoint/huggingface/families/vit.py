"""ViT, and CLIP, which sets one beside a text encoder."""

from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import ONE_ROW, Codec, read_activation, transposed, write_activation
from tencentpretrain.checkpoint.huggingface.families.bert import BIDIRECTIONAL, LAYER_SIZES
from tencentpretrain.checkpoint.huggingface.family import Family, Head, Rule, Values, attention, require_equal, within
from tencentpretrain.checkpoint.keys import DOWN, LAYER, POSITIONS, UP
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer

_SIZES = LAYER_SIZES | {"layer_norm_eps": "layernorm_eps"}
_PRE_NORM = {"layernorm": "standard", "layernorm_positioning": "pre"}
_CLASS_TOKEN = Codec(lambda vector, _: [vector[None, None]], lambda parts, _: parts[0][0, 0])
EMBEDDINGS = [
    Rule("^embeddings.cls_token", "embedding.patch.cls_emb"),
    Rule("^embeddings.patch_embeddings.projection", "embedding.patch.projection"),
    Rule("^embeddings.position_embeddings", f"{POSITIONS}.weight", ONE_ROW),
]
_CLIP_HEAD = [
    Rule("text_projection.weight", "target.clr.encoder_0_projection", transposed()),
    Rule("visual_projection.weight", "target.clr.encoder_1_projection", transposed()),
    Rule("logit_scale", "target.clr.logit_scale"),
]


def read_grid(theirs: Any) -> Values:
    """Return our settings for the size of their images and patches."""
    size, patch = theirs.image_size, theirs.patch_size
    if not isinstance(patch, int) and len(set(patch)) > 1:
        raise InputError("a patch_size that is not square cannot be imported")
    if theirs.num_channels > 4:
        raise InputError(f"num_channels {theirs.num_channels} cannot be imported, since an image has at most 4")
    height, width = (size, size) if isinstance(size, int) else size
    grid = {"image_height": height, "image_width": width, "patch_size": patch if isinstance(patch, int) else patch[0]}
    return grid | {"channels_num": theirs.num_channels, "max_seq_length": 1}  # That grows to the number of patches.


def _write_grid(ours: ModelConfig) -> Values:
    size = ours.image_height if ours.image_height == ours.image_width else [ours.image_height, ours.image_width]
    return {"image_size": size, "patch_size": ours.patch_size, "num_channels": ours.channels_num}


def _read_vit(theirs: Any) -> Values:
    if "ViTForImageClassification" not in (theirs.architectures or ()):  # That class has no pooler.
        require_equal(theirs, "pooler_output_size", "hidden_size")
        if theirs.pooler_act != "tanh":
            raise InputError(f"pooler_act {theirs.pooler_act!r} cannot be imported, only 'tanh'")
    return read_grid(theirs) | {"attention_head_size": getattr(theirs, "head_dim", None)}


def write_patches(ours: ModelConfig) -> Values:
    """Return their keys for those, and for the width of a head."""
    head = {"head_dim": ours.attention_head_size} if ours.attention_head_size else {}
    return _write_grid(ours) | head


VIT = Family(
    "vit",
    "ViT",
    prefix="vit",
    structure=_PRE_NORM
    | {"embedding": ("patch", "pos"), "remove_embedding_layernorm": True, "has_patch_bias": True, "cls_head": "affine"}
    | {"image_preprocess": ("normalize",), "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
    settings=_SIZES | {"hidden_act": "hidden_act"},
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    required={"qkv_bias": True},
    harmless=("encoder_stride", "pooler_output_size", "pooler_act"),  # Of heads that the model may not have.
    harmless_values=BIDIRECTIONAL,
    body=[
        *EMBEDDINGS,
        *within(
            "^encoder.layer.#.",
            LAYER,
            Rule("layernorm_before", "layer_norm_1"),
            *attention("attention.", "attention.query attention.key attention.value output.dense"),
            Rule("layernorm_after", "layer_norm_2"),
            Rule("intermediate.dense", UP),
            Rule("output.dense", DOWN),
        ),
        Rule("^layernorm", "encoder.layer_norm"),
    ],
    heads={"classifier": Head("ForImageClassification", [Rule("classifier", "output_layer_2")])},
    read_more=_read_vit,
    write_more=write_patches,
    pooler="^pooler.dense",
)


def _clip_tower(theirs: str, side: int, final_norm: str, *embeddings: Rule) -> list[Rule]:
    layers = [
        Rule("layer_norm1", "layer_norm_1"),
        *attention("self_attn.", "q_proj k_proj v_proj out_proj"),
        Rule("layer_norm2", "layer_norm_2"),
        Rule("mlp.fc1", UP),
        Rule("mlp.fc2", DOWN),
    ]
    positions = Rule("embeddings.position_embedding", "pos.embedding")
    return [
        *within(theirs, f"embedding.dual.embedding_{side}.", positions, *embeddings),
        *within(f"{theirs}encoder.layers.#.", f"encoder.encoder_{side}.transformer.#.", *layers),
        Rule(theirs + final_norm, f"encoder.encoder_{side}.layer_norm"),
    ]


def _read_clip(theirs: Any) -> Values:
    def tower(config: Any) -> Values:
        own = {ours: getattr(config, name) for name, ours in _SIZES.items()}
        activation = read_activation(config.hidden_act, "hidden_act")
        return own | {"encoder": "transformer", "emb_size": config.hidden_size, "hidden_act": activation}

    text, grid = theirs.text_config, read_grid(theirs.vision_config)
    words = {"embedding": ["word", "pos"], "remove_embedding_layernorm": True, "mask": "causal", "pooling": "last"}
    patches = {"embedding": ["patch", "pos"], "max_seq_length": grid.pop("max_seq_length")}
    sides = {
        "stream_0": tower(text) | words | {"max_seq_length": text.max_position_embeddings},
        "stream_1": tower(theirs.vision_config) | patches,
    }
    shared = {"vocab_size": text.vocab_size, "feature_size": theirs.projection_dim, "dropout": text.attention_dropout}
    return sides | grid | shared


def _write_clip(ours: ModelConfig) -> Values:
    def tower(side: ModelConfig) -> Values:
        own = {name: getattr(side, setting) for name, setting in _SIZES.items()}
        return own | {"hidden_act": write_activation(side.hidden_act), "projection_dim": ours.feature_size}

    text, image = ours.side(0), ours.side(1)
    words = {"vocab_size": ours.vocab_size, "max_position_embeddings": text.max_seq_length}
    towers = {"text_config": tower(text) | words, "vision_config": tower(image) | _write_grid(image)}
    return towers | {"projection_dim": ours.feature_size}


def _check_end_token(theirs: Any, ours: ModelConfig, tokenizer: Tokenizer) -> None:
    """Their text tower pools at eos_token_id, or at the largest id if that is 2. Ours pools at the last token."""
    stated = theirs.text_config.eos_token_id
    pooled = len(tokenizer) - 1 if stated == 2 else stated
    framed = tokenizer.frame([[]], ours.side(0).max_seq_length).ids
    if framed[-1] != pooled or pooled in framed[:-1]:
        raise InputError(
            f"text_config.eos_token_id {stated} cannot be imported: transformers then pools at the first id {pooled}, "
            f"but the tokenizer frames a text with {framed}"
        )


CLIP = Family(
    "clip",
    "CLIP",
    prefix="",
    structure=_PRE_NORM
    | {"embedding": ("dual",), "encoder": "dual", "remove_dual_layernorm": True, "projection": True}
    | {"image_preprocess": ("center_crop", "normalize"), "image_resample": "bicubic"},
    settings={},
    dropouts=(),
    harmless=("text_config.projection_dim", "vision_config.projection_dim"),  # Only a tower on its own reads these.
    harmless_values={"text_config.is_causal": True, "vision_config.is_causal": False},
    check_tokenizer=_check_end_token,
    body=[
        *_clip_tower("text_model.", 0, "final_layer_norm", Rule("embeddings.token_embedding", "word.embedding")),
        *_clip_tower(
            "vision_model.",
            1,
            "post_layernorm",
            Rule("embeddings.class_embedding", "patch.cls_emb", _CLASS_TOKEN),
            Rule("embeddings.patch_embedding", "patch.projection"),
            Rule("pre_layrnorm", "layer_norm"),  # So spelled.
        ),
    ],
    heads={"clr": Head("Model", _CLIP_HEAD)},
    read_more=_read_clip,
    write_more=_write_clip,
)
