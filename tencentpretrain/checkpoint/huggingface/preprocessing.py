"""The files of a Hugging Face processor, which say how images or speech are prepared."""

import logging
from pathlib import Path

from tencentpretrain.checkpoint.huggingface.family import Values
from tencentpretrain.config import ModelConfig
from tencentpretrain.files.json_text import read_object

logger = logging.getLogger(__name__)

PREPROCESSOR_FILE = "preprocessor_config.json"
PREPROCESSING = {"image_preprocess", "image_mean", "image_std", "image_resample", "sampling_rate", "audio_preprocess"}
"""Our settings that stand in that file."""

_RESAMPLING = {"bilinear": 2, "bicubic": 3}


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
