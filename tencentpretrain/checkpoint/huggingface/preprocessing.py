"""The files of a Hugging Face processor, which say how images or speech are prepared."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.huggingface.family import Values
from tencentpretrain.checkpoint.huggingface.unmet import spell, unmet_keys
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.model import IMAGE_FILTERS
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_object, read_optional_object

logger = logging.getLogger(__name__)

PREPROCESSOR_FILE = "preprocessor_config.json"
PREPROCESSING = {
    *("image_preprocess", "image_mean", "image_std", "image_resample", "image_resize"),
    *("sampling_rate", "audio_preprocess"),
}
"""These settings of ours stand in that file."""

_RESAMPLING = {name: number for number, name in enumerate(IMAGE_FILTERS)}
_AUDIO_STEPS = ("normalize_means", "normalize_vars", "do_ceptral_normalize")  # Our names lack the "do_".

_VIT_DEFAULTS: Values = {
    **{"do_resize": True, "size": 224, "default_to_square": True, "resample": _RESAMPLING["bilinear"]},
    **{"do_center_crop": False, "crop_size": None, "do_rescale": True, "rescale_factor": 1 / 255},
    **{"do_normalize": True, "image_mean": 0.5, "image_std": 0.5},
}
_CROPPING = _VIT_DEFAULTS | {"do_center_crop": True, "crop_size": 224, "resample": _RESAMPLING["bicubic"]}
_CLIP_STATISTICS = {"image_mean": [*ModelConfig().image_mean], "image_std": [*ModelConfig().image_std]}
_IMAGE_DEFAULTS = {
    "ViT": _VIT_DEFAULTS,
    "DeiT": _CROPPING | {"size": 256},
    **dict.fromkeys(("CLIP", "Bit"), _CROPPING | _CLIP_STATISTICS | {"default_to_square": False}),
}

# These keys are honoured, or change nothing that the model sees.
_OF_ANY_PROCESSOR = ("processor_class", "feature_extractor_type", "return_tensors", "device")
_IMAGE_KEYS = (
    *(*_VIT_DEFAULTS, *_OF_ANY_PROCESSOR),
    *("image_processor_type", "do_convert_rgb", "disable_grouping", "_valid_processor_keys"),
)
_AUDIO_KEYS = (
    *(*_AUDIO_STEPS, *_OF_ANY_PROCESSOR),
    *("sampling_rate", "feature_size", "padding_side", "padding_value", "return_attention_mask"),
)


def _read_processor(folder: Path) -> tuple[Path, Values | None]:
    file = folder / "processor_config.json"
    joined = read_optional_object(file)
    if theirs := joined.get("image_processor") or joined.get("feature_extractor"):
        return file, theirs
    file = folder / PREPROCESSOR_FILE
    return file, read_object(file) if file.is_file() else None


def read_frame(folder: Path) -> Values:
    """Return our settings for the size in which the model's processor gives images, if it has one."""
    file, theirs = _read_processor(folder)
    if theirs is None:
        return {}
    try:
        theirs = _with_defaults(theirs, "Bit")
        key = "crop_size" if theirs["do_center_crop"] else "size"
        size = _sides(theirs[key], theirs["do_center_crop"] or theirs["default_to_square"])
        return {"image_height": int(size["height"]), "image_width": int(size["width"])}
    except (TypeError, ValueError, AttributeError, KeyError, _Unmet) as error:
        raise InputError(f"{file.name}: must give all images one size, by crop_size or size") from error


def read_preprocessing(folder: Path, model: Values) -> Values:
    """Return our settings for what the model's processor does."""
    file, theirs = _read_processor(folder)
    if theirs is None:
        return {}
    try:
        if "audio_feature_size" in model:
            return _read_audio_steps(theirs, model)
        return _read_image_steps(theirs, model) if "patch_size" in model else {}
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{file.name} is not valid: {error}") from error
    except _Unmet as error:
        raise InputError(f"{file.name}: {error} cannot be imported") from error


class _Unmet(Exception):
    """Its message spells the keys of a processor that we cannot honour."""


def _read_audio_steps(theirs: Values, model: Values) -> Values:
    required = {"feature_extractor_type": "Speech2TextFeatureExtractor", "num_mel_bins": model["audio_feature_size"]}
    if unmet := unmet_keys({"num_mel_bins": 80} | theirs, _AUDIO_KEYS, required):
        raise _Unmet(", ".join(unmet))
    steps = [name.removeprefix("do_") for name in _AUDIO_STEPS if theirs.get(name, True)]
    return {"sampling_rate": theirs.get("sampling_rate", 16000), "audio_preprocess": steps}


def _with_defaults(stated: Values, usual_kind: str) -> Values:
    class_key = "image_processor_type" if stated.get("image_processor_type") else "feature_extractor_type"
    class_name = stated.get(class_key) or usual_kind
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name)
    if kind not in _IMAGE_DEFAULTS:
        raise _Unmet(spell(class_key, class_name))
    return _IMAGE_DEFAULTS[kind] | stated


def _read_image_steps(stated: Values, model: Values) -> Values:
    theirs = _with_defaults(stated, "CLIP" if model.get("encoder") == "dual" else "ViT")
    unmet = unmet_keys(theirs, _IMAGE_KEYS, {"data_format": "channels_first"})
    if theirs["resample"] not in _RESAMPLING.values():
        unmet.append(spell("resample", theirs["resample"]))
    if unmet:
        raise _Unmet(", ".join(unmet))
    resize = _resize_before_crop(theirs, (model["image_height"], model["image_width"]))
    steps = [] if resize is None else ["center_crop"]
    mean, deviation = (_per_channel(theirs[key]) for key in ("image_mean", "image_std"))
    # Our pixels are always divided by 255, so any other factor goes into the mean and the deviation.
    gain = 255 * theirs["rescale_factor"] if theirs["do_rescale"] else 255
    is_rescaled_otherwise = not math.isclose(gain, 1)
    if is_rescaled_otherwise:
        if not theirs["do_normalize"]:
            mean, deviation = _per_channel(0), _per_channel(1)
        mean, deviation = [value / gain for value in mean], [value / gain for value in deviation]
    if theirs["do_normalize"] or is_rescaled_otherwise:
        steps.append("normalize")
    scaling = {"image_resample": IMAGE_FILTERS[theirs["resample"]], "image_resize": resize or []}
    return scaling | {"image_preprocess": steps, "image_mean": mean, "image_std": deviation}


def _per_channel(numbers: Any) -> list[float]:
    if numbers is None:  # Where nothing is normalised.
        return [1.0] * 3
    return list(map(float, numbers)) if isinstance(numbers, list) else [float(numbers)] * 3


def _resize_before_crop(theirs: Values, frame: tuple[int, int]) -> list[int] | None:
    """Return our image_resize, or None if the processor only stretches an image to the model's frame."""
    size, whole = _sides(theirs["size"], theirs["default_to_square"]), _sides(list(frame))
    if not theirs["do_center_crop"]:
        # Theirs then runs only on the images that come out in the frame's size, and stretching treats those alike.
        if theirs["do_resize"] and size not in (whole, {"shortest_edge": min(frame)}):
            logger.warning("Images are scaled to the model's size, not its processor's %s", spell("size", size))
        return None
    if not theirs["do_resize"]:
        raise _Unmet("do_center_crop without do_resize")
    sides = [size["height"], size["width"]] if size.keys() == whole.keys() else list(size.values())
    is_known = size.keys() in (whole.keys(), {"shortest_edge"})
    if not is_known or _sides(theirs["crop_size"]) != whole or sides[0] < frame[0] or sides[-1] < frame[1]:
        sizes = " with ".join(spell(key, theirs[key]) for key in ("size", "crop_size"))
        raise _Unmet(f"{sizes}, for a model of {frame[0]} by {frame[1]} pixels,")
    if size == whole:
        return None
    return [] if sides * 2 == list(frame) else sides


def _sides(size: Any, is_square: bool = True) -> Values:
    """Spell a size as a dict, whichever way the file spells it."""
    if isinstance(size, dict):
        return {key: value for key, value in size.items() if value is not None}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    return {"height": size, "width": size} if is_square else {"shortest_edge": size}


def preprocessor_config(config: ModelConfig) -> Values | None:
    """Return the config of the model's processor, or None if it needs none."""
    side = config.side(1) if config.encoder == "dual" else config
    if side.input_kind == "speech":
        return {
            "feature_extractor_type": "Speech2TextFeatureExtractor",
            **{name: name.removeprefix("do_") in side.audio_preprocess for name in sorted(_AUDIO_STEPS)},
            "feature_size": side.audio_feature_size,
            "num_mel_bins": side.audio_feature_size,
            "sampling_rate": side.sampling_rate,
        }
    if side.input_kind == "text":
        return None
    crops, size = "center_crop" in side.image_preprocess, {"height": side.image_height, "width": side.image_width}
    resize = side.image_resize or (1,)
    if len(resize) > 1:
        scaled = {"height": max(resize[0], side.image_height), "width": max(resize[-1], side.image_width)}
    else:
        scaled = {"shortest_edge": max(*resize, *size.values())}
    return {
        "image_processor_type": "CLIPImageProcessor" if crops or config.encoder == "dual" else "ViTImageProcessor",
        "size": scaled if crops else size,
        "do_center_crop": crops,
        "crop_size": size,
        "do_convert_rgb": side.channels_num == 3,
        "resample": _RESAMPLING[side.image_resample],
        "do_normalize": "normalize" in side.image_preprocess,
        "image_mean": side.image_mean[: side.channels_num],
        "image_std": side.image_std[: side.channels_num],
    }
