"""Batches of several sizes and lengths, as a graph takes them and with what our own model gives for them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.data.example import Example, Text, collate, join
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.retrieval.towers import QUERY, Towers
from tencentpretrain.tokenizers import Tokenizer

_STORY = (
    "On Monday, Anna Weber of Siemens flew from Berlin to Paris. The film that she saw on the way was dull, but the "
    "food was good. Why was her card refused at the hotel? Nobody at the bank could say, and 250 euros are missing. "
)
_WORD_COUNTS = ((9, 3, 14), (1,), (40, 7), (2, 5, 11, 23, 120))  # The first batch is the one that is traced.
_IMAGE_COUNTS = (2, 1, 3)


class Probe(NamedTuple):
    """Outputs that have a value for each token leave the padding out."""

    inputs: dict[str, Tensor]
    outputs: list[Tensor]


def text_probes(model: Model, tokenizer: Tokenizer, theirs: Any, length: int, has_pairs: bool) -> Iterator[Probe]:
    """Each side tokenizes for itself, so the exported tokenizer is checked too."""
    for number, texts in enumerate(_batches(tokenizer, length // 2 - 2)):
        columns = [texts, texts[::-1]] if has_pairs and number != 1 else [texts]
        framed = (tokenizer.frame(list(map(tokenizer.encode, row)), length) for row in zip(*columns, strict=True))
        batch = collate([Example({"src": Text(join(one.ids), one.first_segment)}, {}) for one in framed])
        with torch.no_grad():
            outputs = list(model(batch, predict=True).values())
        if "cmrc" in model.targets:
            outputs = [batch.streams["src"].layout.unpad(output) for output in outputs]
        yield Probe(_tokenized(theirs, columns, "seg" in model.config.embedding), outputs)


def vector_probes(towers: Towers, theirs: Any) -> Iterator[Probe]:
    """The graph gets texts that have their prompt already."""
    prompt, tokenizer = towers.prefixes[QUERY], towers.stored.tokenizer
    for texts in _batches(tokenizer, towers.stored.config.seq_length - len(tokenizer.encode(prompt)) - 3):
        inputs = _tokenized(
            theirs, [[prompt + text for text in texts]], "seg" in towers.stored.model.config.side(0).embedding
        )
        yield Probe(inputs, [towers.vectors([("", text) for text in texts], QUERY, Tally())])


def image_probes(model: Model) -> Iterator[Probe]:
    """Pixels are normalised already."""
    config, rng = model.config, np.random.default_rng(0)
    for count in _IMAGE_COUNTS:
        pixels = rng.standard_normal((count, config.channels_num, config.image_height, config.image_width), np.float32)
        images = (Text(np.zeros(config.patches_num, np.int64), media=image) for image in pixels)
        with torch.no_grad():
            outputs = list(model(collate([Example({"src": image}, {}) for image in images]), predict=True).values())
        yield Probe({"pixel_values": torch.from_numpy(pixels)}, outputs)


def _batches(tokenizer: Tokenizer, most_tokens: int) -> Iterator[list[str]]:
    def text(count: int) -> str:
        words = (_STORY * 4).split()[count : 2 * count]
        while len(words) > 1 and len(tokenizer.encode(" ".join(words))) > most_tokens:
            words.pop()
        return " ".join(words)

    return (list(map(text, counts)) for counts in _WORD_COUNTS)


def _tokenized(theirs: Any, columns: list[list[str]], has_segments: bool) -> dict[str, Tensor]:
    if theirs.pad_token is None:
        raise InputError("its tokenizer has no PAD token, so a graph could not take batches")
    inputs = theirs(*columns, padding=True, padding_side="right", return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"] if has_segments else ["input_ids", "attention_mask"]
    return {name: inputs[name] for name in names if name in inputs}
