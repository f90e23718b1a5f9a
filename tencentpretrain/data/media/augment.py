"""Colour jitter and AutoAugment on Pillow's RGB images. The libraries that have them draw from a global generator."""

from typing import Any

import numpy as np

_JITTER, _HUE_JITTER = 0.4, 0.1
_GREY = (128, 128, 128)
# The ImageNet policy of Cubuk et al. 2019. An entry is two operations, each with a chance and a level of 0 to 9.
_POLICY = """
    posterize .4 8 rotate .6 9      | solarize .6 5 autocontrast .6 0 | equalize .8 0 equalize .6 0
    posterize .6 7 posterize .6 6   | equalize .4 0 solarize .2 4     | equalize .4 0 rotate .8 8
    solarize .6 3 equalize .6 0     | posterize .8 5 equalize 1 0     | rotate .2 3 solarize .6 8
    equalize .6 0 posterize .4 6    | rotate .8 8 Color .4 0          | rotate .4 9 equalize .6 0
    equalize 0 0 equalize .8 0      | invert .6 0 equalize 1 0        | Color .6 4 Contrast 1 8
    rotate .8 8 Color 1 2           | Color .8 8 solarize .8 7        | Sharpness .4 7 invert .6 0
    shear .6 5 equalize 1 0         | Color .4 0 equalize .6 0        | equalize .4 0 solarize .2 4
    solarize .6 5 autocontrast .6 0 | invert .6 0 equalize 1 0        | Color .6 4 Contrast 1 8
    equalize .8 0 equalize .6 0
"""
SUB_POLICIES = [entry.split() for line in _POLICY.strip().splitlines() for entry in line.split("|")]


def jitter_colours(image: Any, rng: np.random.Generator) -> Any:
    """Change brightness, contrast, saturation and hue, in a random order."""
    from PIL import Image, ImageEnhance

    for name in rng.permutation(["Brightness", "Contrast", "Color", "hue"]).tolist():
        if name == "hue":
            planes = np.array(image.convert("HSV"))
            planes[..., 0] += np.uint8(round(255 * rng.uniform(-_HUE_JITTER, _HUE_JITTER)) % 256)
            image = Image.frombytes("HSV", image.size, planes.tobytes()).convert("RGB")
        else:
            image = getattr(ImageEnhance, name)(image).enhance(1 + rng.uniform(-_JITTER, _JITTER))
    return image


def auto_augment(image: Any, rng: np.random.Generator) -> Any:
    """Apply a random entry of AutoAugment's ImageNet policy."""
    chosen = SUB_POLICIES[rng.integers(len(SUB_POLICIES))]
    for name, chance, level in (chosen[:3], chosen[3:]):
        if rng.random() < float(chance):
            image = _apply(image, name, int(level) / 9, 1 if rng.random() < 0.5 else -1)
    return image


def _apply(image: Any, name: str, strength: float, sign: int) -> Any:
    from PIL import Image, ImageEnhance, ImageOps

    if name == "rotate":
        return image.rotate(30 * strength * sign, fillcolor=_GREY)
    if name == "shear":
        slant = (1, 0.3 * strength * sign, 0, 0, 1, 0)
        return image.transform(image.size, Image.Transform.AFFINE, slant, Image.Resampling.BICUBIC, fillcolor=_GREY)
    if name == "posterize":
        return ImageOps.posterize(image, round(8 - 4 * strength))
    if name == "solarize":
        return ImageOps.solarize(image, round(256 * (1 - strength)))
    if name.istitle():
        return getattr(ImageEnhance, name)(image).enhance(1 + 0.9 * strength * sign)
    return getattr(ImageOps, name)(image)
