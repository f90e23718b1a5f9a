"""Masked image modelling, as in BEiT: predict the image tokenizer's code of each hidden patch."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import torch.nn.functional as F

from tencentpretrain.batch import Batch, Ints, Labels
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.media.images import image_text
from tencentpretrain.errors import InputError
from tencentpretrain.objectives.base import Items, Line
from tencentpretrain.objectives.media import MediaDataset, MediaLoader
from tencentpretrain.objectives.mlm import MlmTrainer


class BeitDataset(MediaDataset):
    """Stores only the path of each image."""

    format = CorpusFormat("a path per line, a table with a path column, or a folder", ("path",), has_media=True)
    special_tokens = ()
    settings = ("mask_prob",)
    has_text = False
    has_image_codes = True

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        return ([line.ids["path"]] for line in lines)


class BeitDataLoader(MediaLoader):
    """Hides random patches, and labels them with their codes once the batch is on the device."""

    record_shapes = ("p",)

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        model, coder, size = self.model, self.image_tokenizer, self.model.patch_size
        if coder.grid(model.image_height, model.image_width, model.channels_num) != model.patch_grid:
            raise InputError(f"{coder.path}: has a code per {coder.stride} pixels, but patch_size is {size}")
        image, count = image_text(path, model, self.augmenting(rng)), model.patches_num
        hidden = 1 + np.sort(rng.permutation(count - 1)[: max(1, int(self.config.mask_prob * count))])
        image.ids[hidden] = 1
        return Example({"src": image}, {"mlm": Answers(hidden, np.zeros_like(hidden))})

    def record_items(self, record: Record) -> list[Ints]:
        return []

    def finish(self, batch: Batch) -> Batch:
        rows = batch.labels["mlm"].rows
        codes = F.pad(self.codes_of(batch), (1, 0)).flatten()  # The class token has none.
        return dataclasses.replace(batch, labels={"mlm": Labels(rows, codes[rows])})


class BeitTrainer(MlmTrainer):
    """Trains the masked-token head on patches."""

    reads = ("masked_patch",)
