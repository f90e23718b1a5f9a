"""Transparent pixels, in every way that a file can hold them."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tencentpretrain.data.media.images import open_image
from tests.task_cases import FILES, column, tsv

SHAPE = np.eye(8, dtype=np.uint8)  # Black, on a transparent ground.
ON_WHITE = 255 - 255 * SHAPE


def with_alpha(alpha):
    return Image.fromarray(np.stack([0 * alpha] * 3 + [alpha], axis=2))


def with_palette():
    image = Image.fromarray(SHAPE).convert("P")
    image.putpalette([9, 9, 9, 0, 0, 0])
    return image


def write_png(path, bits, colour_type, rows, transparent):
    """Pillow does not write these depths."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 8, 8, bits, colour_type, 0, 0, 0),
        b"tRNS": struct.pack(f">{len(transparent)}H", *transparent),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND": b"",
    }
    parts = (
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


GROUND = 1 - SHAPE
FORMS = {
    "rgba": lambda path: with_alpha(255 * SHAPE).save(path, "PNG"),
    "grey and alpha": lambda path: with_alpha(255 * SHAPE).convert("LA").save(path, "PNG"),
    "webp": lambda path: with_alpha(255 * SHAPE).save(path, "WEBP", lossless=True),
    "tiff": lambda path: with_alpha(255 * SHAPE).save(path, "TIFF"),
    "palette": lambda path: with_palette().save(path, "PNG", transparency=0),
    "gif": lambda path: with_palette().save(path, "GIF", transparency=0),
    "grey key": lambda path: Image.fromarray(9 * GROUND).save(path, "PNG", transparency=9),
    "colour key": lambda path: Image.fromarray(9 * GROUND).convert("RGB").save(path, "PNG", transparency=(9, 9, 9)),
    "4 bits": lambda path: write_png(path, 4, 0, 16 * GROUND[:, ::2] + GROUND[:, 1::2], [1]),
    "16 bits": lambda path: write_png(path, 16, 0, (9000 * GROUND.astype(int)).astype(">u2"), [9000]),
    "48 bits": lambda path: write_png(path, 16, 2, (9000 * GROUND.astype(int)).repeat(3, 1).astype(">u2"), [9000] * 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_transparent_ground_is_white_unless_the_model_reads_alpha(tmp_path, form):
    FORMS[form](path := tmp_path / "image")
    assert np.array_equal(open_image(path, "L"), ON_WHITE)
    assert np.array_equal(open_image(path, "RGB"), np.stack([ON_WHITE] * 3, axis=2))
    for mode in ("LA", "RGBA"):
        assert np.array_equal(open_image(path, mode).getchannel("A"), 255 * SHAPE)


def test_half_transparent_black_is_grey(tmp_path):
    with_alpha(np.full((2, 2), 55, np.uint8)).save(tmp_path / "image.png")
    assert (np.asarray(open_image(tmp_path / "image.png")) == 200).all()


def test_a_model_reads_alpha_as_it_was_trained_to(space):
    with_alpha(255 * SHAPE).save("clear.png")
    Image.fromarray(ON_WHITE).save("white.png")
    Image.fromarray(0 * SHAPE).save("black.png")
    tsv("label path", [(0, "clear.png"), (0, "white.png"), (1, "black.png")])(space)
    space.config("vit/tiny", img_dim=8)
    space.run(f"finetune image_classifier --config_path config.json {FILES} --output_model_path new --epochs_num 1")
    torch.save(dict(space.weights("new")), "bare")

    def read_like(flags):
        infer = "infer image_classifier --test_path data --prediction_path logits --output_logits --batch_size 1"
        log = space.run(f"{infer} {flags}").log
        clear, white, black = column((space.folder / "logits").read_text(), 1)
        assert white != black
        return {white: "white", black: "black"}[clear], "transparent pixels" in log

    assert read_like("--load_model_path new") == ("white", False)
    assert read_like("--load_model_path bare --config_path config.json") == ("black", True)
    assert read_like("--load_model_path bare --config_path config.json --image_background white") == ("white", False)
