"""DINOv2: a ViT with gains on its blocks, which takes images of any size."""

import dataclasses
from typing import Any

from tencentpretrain.checkpoint.huggingface.codecs import read_activation, stacked, write_activation
from tencentpretrain.checkpoint.huggingface.families.vit import EMBEDDINGS, VIT, read_grid, write_patches
from tencentpretrain.checkpoint.huggingface.family import Rule, Values, attention, within
from tencentpretrain.checkpoint.keys import ATTENDED_NORM, DOWN, FED_NORM, GATE, LAYER, UP
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


def _read_dinov2(theirs: Any) -> Values:
    ours = read_grid(theirs) | {"attention_head_size": getattr(theirs, "head_dim", None)}
    if ours["image_height"] != ours["image_width"]:
        raise InputError("an image_size that is not square cannot be imported")
    inner, activation = int(theirs.hidden_size * theirs.mlp_ratio), theirs.hidden_act
    if theirs.use_swiglu_ffn:
        return ours | {"feed_forward": "gated", "hidden_act": "silu", "feedforward_size": (2 * inner // 3 + 7) // 8 * 8}
    return ours | {"hidden_act": read_activation(activation, "hidden_act"), "feedforward_size": inner}


def _write_dinov2(ours: ModelConfig) -> Values:
    is_gated, ratio = ours.feed_forward == "gated", ours.require("feedforward_size") / ours.require("hidden_size")
    theirs = {"use_swiglu_ffn": is_gated, "mlp_ratio": int(1.5 * ratio) if is_gated else round(ratio)}
    return write_patches(ours) | theirs | {"hidden_act": write_activation(ours.hidden_act), "use_mask_token": False}


DINOV2 = dataclasses.replace(
    VIT,
    model_type="dinov2",
    name="Dinov2",
    prefix="dinov2",
    structure=VIT.structure | {"has_layer_scale": True, "cls_head": "with_mean", "position_resample": "bicubic"},
    settings={name: own for name, own in VIT.settings.items() if name not in ("intermediate_size", "hidden_act")},
    # These act on new weights, in training, or in their class for backbones.
    harmless=(
        *("layerscale_value", "drop_path_rate", "use_mask_token"),
        *("apply_layernorm", "reshape_hidden_states", "_out_features", "_out_indices"),
    ),
    body=[
        *EMBEDDINGS,
        *within(
            "^encoder.layer.#.",
            LAYER,
            Rule("norm1", "layer_norm_1"),
            *attention("attention.", "attention.query attention.key attention.value output.dense"),
            Rule("layer_scale1.lambda1", f"{ATTENDED_NORM}.gamma"),
            Rule("norm2", "layer_norm_2"),
            Rule("mlp.fc1", UP),
            Rule("mlp.fc2", DOWN),
            Rule("mlp.weights_in", (GATE, UP), stacked(2)),
            Rule("mlp.weights_out", DOWN),
            Rule("layer_scale2.lambda1", f"{FED_NORM}.gamma"),
        ),
        Rule("^layernorm", "encoder.layer_norm"),
    ],
    read_more=_read_dinov2,
    write_more=_write_dinov2,
    unused=lambda ours: ["mlp.fc" if ours.feed_forward == "gated" else "mlp.weights_"],
    pooler=None,
    takes_any_size=True,
)
