"""From an image file to the bytes [C, h, w] that a model reads."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tencentpretrain.config import ModelConfig
from tencentpretrain.config.model import IMAGE_FILTERS
from tencentpretrain.data.example import Text
from tencentpretrain.data.media.augment import auto_augment, jitter_colours
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.text import check_file

logger = logging.getLogger(__name__)

MAX_PIXELS = 178_956_970  # Pillow's own limit.
# Pillow also knows formats such as EPS, for which it would run a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_CROP_TRIES = 10
_DARKEST_16_BITS = 1 << 12  # Scanners and cameras put 12 bits or fewer into such a file.
_ALPHA_DROPPED = (
    "its transparent pixels show whatever colour lies under them, often black, since this model was trained with "
    "image_background none; --image_background white lays them on white"
)
_warned: set[tuple[Path, str]] = set()


def open_image(path: str | Path, mode: str = "RGB", background: str = "white") -> Any:
    """Decode an image whole, and turn it upright. Unless `mode` has alpha, it is laid on `background`."""
    images, operations = (import_extra(f"PIL.{name}", "vision", "reading images") for name in ("Image", "ImageOps"))
    check_file(path, is_one_of_many=True)
    try:
        with warnings.catch_warnings(action="ignore"), images.open(path, formats=_FORMATS) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):  # A camera's MPO adds only previews.
                _warn(path, "it has several frames or pages, of which only the first is read")
            _scale_transparent_colour(image)
            operations.exif_transpose(image, in_place=True)
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise InputError(f"{path}: has 32 bits per sample, whose range is not known; save it with 8 or 16")
            decoded = _in_8_bits(image, images, path) if image.mode.startswith("I") else image
            if decoded.has_transparency_data and not mode.endswith("A"):
                layer = decoded.convert("RGBA")
                if layer.getchannel("A").getextrema()[0] < 255:
                    if background == "none":
                        _warn(path, _ALPHA_DROPPED)
                    else:
                        decoded = images.alpha_composite(images.new("RGBA", layer.size, background), layer)
            return decoded.convert(mode)
    except InputError:
        raise
    except images.DecompressionBombError as error:
        raise InputError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Damaged files raise almost anything.
        raise InputError(f"{path}: is damaged, or no image in one of the formats {', '.join(_FORMATS)}") from error


def read_image(path: str | Path, config: ModelConfig, rng: np.random.Generator | None) -> np.ndarray:
    """Return an image's bytes [C, h, w] at the model's size. Without `rng` nothing is augmented."""
    steps, size = config.image_preprocess, (config.image_width, config.image_height)
    image = open_image(path, _MODES[config.channels_num], config.image_background)
    resample = IMAGE_FILTERS.index(config.image_resample)
    if rng is not None and "crop" in steps:
        image = image.crop(_random_box(image.width, image.height, config.image_crop_scale, rng)).resize(size, resample)
    elif "center_crop" in steps:
        image = _fill(image, *size, config.image_resize, resample)
    else:
        image = image.resize(size, resample)
    if rng is not None and "horizontal_flip" in steps and rng.random() < 0.5:
        image = image.transpose(0)  # Left for right.
    for step, augment in (("color_jitter", jitter_colours), ("autoaugment", auto_augment)):
        if rng is not None and step in steps:
            image = augment(image.convert("RGB"), rng).convert(image.mode)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def image_text(path: str | Path, config: ModelConfig, rng: np.random.Generator | None) -> Text:
    """Read an image as a sequence with a position per patch."""
    return Text(np.zeros(config.patches_num, np.int64), media=read_image(path, config, rng))


def _scale_transparent_colour(image: Any) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the colour that the file calls transparent."""
    if image.format != "PNG" or (colour := image.info.get("transparency")) is None:
        return
    stored_as = image.tile[0][3]
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in colour)
    elif stored_as in ("L;2", "L;4") and colour <= (brightest := 2 ** int(stored_as[-1]) - 1):
        image.info["transparency"] = colour * 255 // brightest


def _in_8_bits(image: Any, images: Any, path: str | Path) -> Any:
    """Scale a grey image of 16 bits, which converting would clip."""
    samples = np.asarray(image)
    if 0 < samples.max() < _DARKEST_16_BITS:
        _warn(path, "it uses at most 12 of its 16 bits, and so is read as almost black; scale it to the full range")
    grey = images.fromarray((samples >> 8).clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(images.fromarray(255 * (samples != image.info["transparency"]).astype(np.uint8)))
    return grey


def _warn(path: str | Path, message: str) -> None:
    """Name only the first such image of each folder, since images are read again in every epoch."""
    if (kind := (Path(path).absolute().parent, message)) not in _warned:
        _warned.add(kind)
        logger.warning("%s: %s (others in its folder are not named)", path, message)


def _fill(image: Any, width: int, height: int, resize: tuple[int, ...], resample: int) -> Any:
    """Scale as `resize` says, at least until the frame is covered, and keep the middle."""
    down, across = (max(height, resize[0]), max(width, resize[-1])) if resize else (height, width)
    if len(resize) > 1:
        scaled = (across, down)
    elif image.width * down > image.height * across:
        scaled = (image.width * down // image.height, down)
    else:
        scaled = (across, image.height * across // image.width)
    left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
    return image.resize(scaled, resample).crop((left, top, left + width, top + height))


def _random_box(width: int, height: int, least_area: float, rng: np.random.Generator) -> tuple[int, int, int, int]:
    """Pick Inception's crop: a random share of the area, between 3:4 and 4:3; failing that, the middle."""
    for _ in range(_CROP_TRIES):
        area, aspect = width * height * rng.uniform(least_area, 1), (4 / 3) ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
