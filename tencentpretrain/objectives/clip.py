"""Contrastive pre-training on captions and images, as in CLIP."""

import functools

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.matches import ids_key, key_of, match_labels, wanted_keys
from tencentpretrain.data.media.images import image_text
from tencentpretrain.files.text import check_file
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.objectives.media import MediaLoader


class ClipDataLoader(MediaLoader):
    """Serves the caption to the first tower and the image to the second."""

    compares_examples = True

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        image = image_text(path, self._image_side, self.augmenting(rng))
        content = check_file(path, is_one_of_many=True).read_bytes()  # A copy of the image may have another name.
        keys = [ids_key(items[0]), key_of(content)]
        labels = {"clr": Answers.of_sequence(0), **match_labels(wanted_keys(keys), [keys])}
        return Example({"src_0": Text(items[0]), "src_1": image}, labels)

    @functools.cached_property
    def _image_side(self) -> ModelConfig:
        return self.model.side(1)


class ClipTrainer(PretrainTrainer):
    """Trains a text tower and an image tower to find each other's items."""

    targets = ("clr",)
    needs_dual = True
    reads = ("text", "patch")
    log_fields = (("acc", "acc:"),)
