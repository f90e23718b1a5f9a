"""Text to image, as in DALL-E: a language model writes an image's codes after its caption."""

import dataclasses
import functools
import math

import numpy as np

from tencentpretrain.batch import Batch, Ints, Labels
from tencentpretrain.data.example import Example, join
from tencentpretrain.data.media.images import read_image
from tencentpretrain.objectives.lm import next_token_example
from tencentpretrain.objectives.media import MediaDataset, MediaLoader


class DalleDataset(MediaDataset):
    """Stores captions and paths; the images' codes are computed in training."""

    has_image_codes = True


class DalleDataLoader(MediaLoader):
    """Serves each caption followed by room for its image's codes."""

    @functools.cached_property
    def codes_num(self) -> int:
        """Count the codes that stand for one image."""
        model = self.model
        return math.prod(self.image_tokenizer.grid(model.image_height, model.image_width, model.channels_num))

    @property
    def longest(self) -> int:
        return self.seq_length + self.codes_num - 1

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        (caption,) = items
        example = next_token_example(join(caption, [0] * self.codes_num), len(caption), len(caption) - 1)
        text = example.texts("src")[0]._replace(media=read_image(path, self.model, self.augmenting(rng)))
        return Example({"src": text}, example.labels)

    def finish(self, batch: Batch) -> Batch:
        """Fill in the codes, whose ids follow the words'. Each is the label of one position and the next's input."""
        stream, rows = batch.streams["src"], batch.labels["lm"].rows
        ids = self.codes_of(batch) + len(self.recipe.tokenizer)
        inputs = stream.ids.index_copy(0, rows.view_as(ids)[:, 1:].flatten(), ids[:, :-1].flatten())
        streams = {"src": dataclasses.replace(stream, ids=inputs, media=None)}
        return dataclasses.replace(batch, streams=streams, labels={"lm": Labels(rows, ids.flatten())})
