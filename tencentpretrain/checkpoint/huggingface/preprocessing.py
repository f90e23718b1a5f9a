"""The files of a Hugging Face processor, which say how images or speech are prepared."""

import logging
from pathlib import Path

from tencentpretrain.checkpoint.huggingface.family import Values
from tencentpretrain.config import ModelConfig
from tencentpretrain.files.json_text import read_object, read_optional_object

logger = logging.getLogger(__name__)

PREPROCESSOR_FILE = "preprocessor_config.json"
PREPROCESSING = {"image_preprocess", "image_mean", "image_std", "image_resample", "sampling_rate", "audio_preprocess"}
"""These settings of ours stand in that file."""

_RESAMPLING = {"bilinear": 2, "bicubic": 3}
_AUDIO_STEPS = ("normalize_means", "normalize_vars", "do_ceptral_normalize")  # Our names lack the "do_".


def read_preprocessing(folder: Path, model: Values) -> Values:
    """Return our settings for what the model's processor does."""
    file = folder / "processor_config.json"
    joined = read_optional_object(file)
    theirs = joined.get("image_processor") or joined.get("feature_extractor")
    if not theirs:
        file = folder / PREPROCESSOR_FILE
        if not file.is_file():
            return {}
        theirs = read_object(file)
    if "audio_feature_size" in model:
        steps = [name.removeprefix("do_") for name in _AUDIO_STEPS if theirs.get(name, True)]
        return {"sampling_rate": theirs.get("sampling_rate", 16000), "audio_preprocess": steps}
    return _read_image_steps(theirs, model, file) if "patch_size" in model else {}


def _read_image_steps(theirs: Values, model: Values, file: Path) -> Values:
    ours = {name: theirs[name] for name in ("image_mean", "image_std") if theirs.get(name)}
    if "resample" in theirs:
        ours["image_resample"] = "bicubic" if theirs["resample"] == _RESAMPLING["bicubic"] else "bilinear"
    size = theirs.get("size", model["image_height"])
    if isinstance(size, dict):
        size = list(size.values())
    sides = size if isinstance(size, list) else [size]
    has_our_size = set(sides) <= {model["image_height"], model["image_width"], None}
    if not has_our_size or theirs.get("resample", _RESAMPLING["bilinear"]) not in _RESAMPLING.values():
        logger.warning("%s: its size or filter cannot be imported, so images are resized a little differently", file)
    steps = []
    if theirs.get("do_center_crop", "center_crop" in model["image_preprocess"]):
        steps.append("center_crop")
    if theirs.get("do_normalize", True):
        steps.append("normalize")
    return ours | {"image_preprocess": steps}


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
