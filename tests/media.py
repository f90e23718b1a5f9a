"""Toy images and recordings of two kinds, named by a word each: `red` ones and `cat` ones."""

import numpy as np
import torch

WORDS = ("red", "cat")


def picture(kind, seed, size=(20, 24)):
    """Reddish and brighter to the right, or bluish and brighter downwards."""
    from PIL import Image

    slope = np.linspace(0.3, 1, size[1 - kind]).reshape((1, -1, 1) if kind == 0 else (-1, 1, 1))
    pixels = np.array([(220, 60, 30), (30, 90, 220)][kind]) * slope + np.random.default_rng(seed).uniform(
        0, 30, (*size, 3)
    )
    return Image.fromarray(pixels.astype(np.uint8))


def sound(kind, seed, rate=8000):
    """A tone that rises, or one that falls."""
    rng = np.random.default_rng(seed)
    time = np.arange(int(rate * rng.choice([0.2, 0.25, 0.3]))) / rate
    start, change = [(300, 4000), (3000, -4000)][kind]
    return 0.3 * np.sin(2 * np.pi * (start + rng.uniform(0, 200) + change * time) * time)


def table(space, columns, sounds=False, count=40, first=0):
    """Writes the files, and returns the text of a table with these columns."""
    (space.folder / "media").mkdir(exist_ok=True)
    lines = ["\t".join(columns)]
    for number in range(first, first + count):
        kind, path = number % 2, f"media/{number}.{'wav' if sounds else 'png'}"
        if sounds:
            import soundfile

            soundfile.write(space.folder / path, sound(kind, number), 8000)
        else:
            picture(kind, number).save(space.folder / path)
        cells = {
            "path": path,
            "wav_path": path,
            "label": str(kind),
            "text": f"{WORDS[kind]}{' .' * (number % 3 > 0 and not sounds)}",
        }
        lines.append("\t".join(cells[column] for column in columns))
    return "\n".join(lines) + "\n"


def random_image_tokenizer(folder):
    """As diffusers saves one: 16 codes, one per 4 x 4 pixels."""
    from diffusers import VQModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model = VQModel(
        **blocks, block_out_channels=[4] * 3, norm_num_groups=2, num_vq_embeddings=16, mid_block_add_attention=False
    )
    torch.nn.init.normal_(model.quantize.embedding.weight, std=0.5)
    model.save_pretrained(folder)
