"""The families that read images or speech, and the files that say how those are prepared."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import ONE_ROW, SAME, Codec, transposed
from tencentpretrain.checkpoint.huggingface.family import (
    DOWN,
    LAYER,
    LM_OUTPUT,
    POSITIONS,
    UP,
    Family,
    Head,
    Rule,
    Values,
    attention,
    read_activation,
    within,
    write_activation,
)
from tencentpretrain.checkpoint.huggingface.seq2seq import BART, bart_body
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_object

logger = logging.getLogger(__name__)

PREPROCESSOR_FILE = "preprocessor_config.json"
PREPROCESSING = {"image_preprocess", "image_mean", "image_std", "image_resample", "sampling_rate", "audio_preprocess"}
"""Our settings that stand in that file."""

_RESAMPLING = {"bilinear": 2, "bicubic": 3}
_SIZES = {"hidden_size": "hidden_size", "intermediate_size": "feedforward_size", "num_hidden_layers": "layers_num"}
_SIZES |= {"num_attention_heads": "heads_num", "layer_norm_eps": "layernorm_eps"}
_PRE_NORM = {"layernorm": "standard", "layernorm_positioning": "pre"}


def _read_grid(theirs: Any) -> Values:
    size, patch = theirs.image_size, theirs.patch_size
    if not isinstance(patch, int) and len(set(patch)) > 1:
        raise InputError("patches that are not square cannot be imported")
    height, width = (size, size) if isinstance(size, int) else size
    grid = {"image_height": height, "image_width": width, "patch_size": patch if isinstance(patch, int) else patch[0]}
    return grid | {"channels_num": theirs.num_channels, "max_seq_length": 1}  # That grows to the number of patches.


def _write_grid(ours: ModelConfig) -> Values:
    size = ours.image_height if ours.image_height == ours.image_width else [ours.image_height, ours.image_width]
    return {"image_size": size, "patch_size": ours.patch_size, "num_channels": ours.channels_num}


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
    body=[
        Rule("^embeddings.cls_token", "embedding.patch.cls_emb"),
        Rule("^embeddings.patch_embeddings.projection", "embedding.patch.projection"),
        Rule("^embeddings.position_embeddings", f"{POSITIONS}.weight", ONE_ROW),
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
    read_more=_read_grid,
    write_more=_write_grid,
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
    return [
        *within(
            theirs,
            f"embedding.dual.embedding_{side}.",
            Rule("embeddings.position_embedding", "pos.embedding"),
            *embeddings,
        ),
        *within(f"{theirs}encoder.layers.#.", f"encoder.encoder_{side}.transformer.#.", *layers),
        Rule(theirs + final_norm, f"encoder.encoder_{side}.layer_norm"),
    ]


def _read_clip(theirs: Any) -> Values:
    def tower(config: Any) -> Values:
        own = {ours: getattr(config, name) for name, ours in _SIZES.items()}
        return own | {
            "encoder": "transformer",
            "emb_size": config.hidden_size,
            "hidden_act": read_activation(config.hidden_act),
        }

    text, grid = theirs.text_config, _read_grid(theirs.vision_config)
    words = {"embedding": ["word", "pos"], "remove_embedding_layernorm": True, "mask": "causal", "pooling": "last"}
    sides = {
        "stream_0": tower(text) | words | {"max_seq_length": text.max_position_embeddings},
        "stream_1": tower(theirs.vision_config)
        | {"embedding": ["patch", "pos"], "max_seq_length": grid.pop("max_seq_length")},
    }
    return (
        sides
        | grid
        | {"vocab_size": text.vocab_size, "feature_size": theirs.projection_dim, "dropout": text.attention_dropout}
    )


def _write_clip(ours: ModelConfig) -> Values:
    def tower(side: ModelConfig) -> Values:
        own = {name: getattr(side, setting) for name, setting in _SIZES.items()}
        return own | {"hidden_act": write_activation(side.hidden_act), "projection_dim": ours.feature_size}

    text, image = ours.side(0), ours.side(1)
    words = {"vocab_size": ours.vocab_size, "max_position_embeddings": text.max_seq_length}
    return {
        "text_config": tower(text) | words,
        "vision_config": tower(image) | _write_grid(image),
        "projection_dim": ours.feature_size,
    }


CLIP = Family(
    "clip",
    "CLIP",
    prefix="",
    structure=_PRE_NORM
    | {"embedding": ("dual",), "encoder": "dual", "remove_dual_layernorm": True, "projection": True}
    | {"image_preprocess": ("center_crop", "normalize"), "image_resample": "bicubic"},
    settings={},
    dropouts=(),
    body=[
        *_clip_tower("text_model.", 0, "final_layer_norm", Rule("embeddings.token_embedding", "word.embedding")),
        *_clip_tower(
            "vision_model.",
            1,
            "post_layernorm",
            Rule(
                "embeddings.class_embedding",
                "patch.cls_emb",
                Codec(lambda one, _: [one[None, None]], lambda own, _: own[0][0, 0]),
            ),
            Rule("embeddings.patch_embedding", "patch.projection"),
            Rule("pre_layrnorm", "layer_norm"),  # So spelled.
        ),
    ],
    heads={
        "clr": Head(
            "Model",
            [
                Rule("text_projection.weight", "target.clr.encoder_0_projection", transposed()),
                Rule("visual_projection.weight", "target.clr.encoder_1_projection", transposed()),
                Rule("logit_scale", "target.clr.logit_scale"),
            ],
        )
    },
    read_more=_read_clip,
    write_more=_write_clip,
)


def _read_speech(theirs: Any) -> Values:
    if theirs.pad_token_id != 1:
        raise InputError("only pad_token_id 1 can be imported, since positions are numbered from it")
    channels = [theirs.conv_channels] * (theirs.num_conv_layers - 1) + [2 * theirs.d_model]
    return {"conv_channels": channels, "conv_kernel_sizes": list(theirs.conv_kernel_sizes)}


SPEECH_TO_TEXT = dataclasses.replace(
    BART,
    model_type="speech_to_text",
    name="Speech2Text",
    structure=_PRE_NORM
    | {"embedding": ("speech", "sinusoidalpos"), "tgt_embedding": ("word", "sinusoidalpos"), "decoder": "transformer"}
    | {"layernorm_eps": 1e-5, "remove_embedding_layernorm": True, "exact_speech_length": True},
    settings={name: ours for name, ours in BART.settings.items() if ours not in ("max_seq_length", "scale_embedding")}
    | {"max_source_positions": "max_audio_frames", "input_feat_per_channel": "audio_feature_size"}
    | {"num_conv_layers": "conv_layers_num"},
    required={"is_encoder_decoder": True, "scale_embedding": True, "input_channels": 1},
    body=[Rule("^encoder.conv.conv_layers.#", "embedding.speech.conv.conv_layers.#.0"), *bart_body(SAME)],
    heads={"lm": Head("ForConditionalGeneration", [Rule("lm_head", LM_OUTPUT)])},
    read_more=_read_speech,
    write_more=lambda ours: {
        "conv_channels": ours.conv_channels[0],
        "conv_kernel_sizes": ours.conv_kernel_sizes,
        "pad_token_id": 1,
    },
    unused=lambda ours: [],
)


def read_preprocessing(folder: Path, model: Values) -> Values:
    """Our settings for what the model's processor does."""
    joined = read_object(file) if (file := folder / "processor_config.json").is_file() else {}
    theirs = joined.get("image_processor") or joined.get("feature_extractor")
    if (theirs := theirs or (read_object(file) if (file := folder / PREPROCESSOR_FILE).is_file() else None)) is None:
        return {}
    if "audio_feature_size" in model:
        steps = {
            "normalize_means": "normalize_means",
            "normalize_vars": "normalize_vars",
            "do_ceptral_normalize": "ceptral_normalize",
        }
        return {
            "sampling_rate": theirs.get("sampling_rate", 16000),
            "audio_preprocess": [ours for name, ours in steps.items() if theirs.get(name, True)],
        }
    if "patch_size" not in model:
        return {}
    crops = theirs.get("do_center_crop", "center_crop" in model["image_preprocess"])
    ours = {name: theirs[name] for name in ("image_mean", "image_std") if theirs.get(name)}
    if "resample" in theirs:
        ours["image_resample"] = "bicubic" if theirs["resample"] == _RESAMPLING["bicubic"] else "bilinear"
    size = theirs.get("size", model["image_height"])
    sides = set(size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]) - {None}
    if theirs.get("resample", 2) not in _RESAMPLING.values() or not sides <= {
        model["image_height"],
        model["image_width"],
    }:
        logger.warning("%s: its size or filter cannot be imported, so images are resized a little differently", file)
    return ours | {"image_preprocess": ["center_crop"] * crops + ["normalize"] * theirs.get("do_normalize", True)}


def preprocessor_config(config: ModelConfig) -> Values | None:
    """For the model's processor, if it needs one."""
    side = config.side(1) if config.encoder == "dual" else config
    if side.input_kind == "speech":
        steps = {
            name: name.removeprefix("do_") in side.audio_preprocess
            for name in ("do_ceptral_normalize", "normalize_means", "normalize_vars")
        }
        sizes = dict.fromkeys(("feature_size", "num_mel_bins"), side.audio_feature_size) | {
            "sampling_rate": side.sampling_rate
        }
        return {"feature_extractor_type": "Speech2TextFeatureExtractor", **steps, **sizes}
    if side.input_kind == "text":
        return None
    crops, size = "center_crop" in side.image_preprocess, {"height": side.image_height, "width": side.image_width}
    return {
        "image_processor_type": "CLIPImageProcessor" if crops or config.encoder == "dual" else "ViTImageProcessor",
        "size": {"shortest_edge": max(size.values())} if crops else size,
        "do_center_crop": crops,
        "crop_size": size,
        "do_convert_rgb": side.channels_num == 3,
        "resample": _RESAMPLING[side.image_resample],
        "do_normalize": "normalize" in side.image_preprocess,
        "image_mean": side.image_mean[: side.channels_num],
        "image_std": side.image_std[: side.channels_num],
    }
