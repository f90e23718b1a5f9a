"""Supervised pre-training on labelled images, as in ViT."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.media.images import image_text
from tencentpretrain.objectives.base import Items, Line
from tencentpretrain.objectives.cls import ClsTrainer, label_number
from tencentpretrain.objectives.media import MediaDataset, MediaLoader


class VitDataset(MediaDataset):
    """Stores each image's path and the number of its label."""

    format = CorpusFormat("label TAB path, or a folder per class", ("label", "path"), has_media=True)
    special_tokens = ()
    has_text = False

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            yield [line.ids["path"], [self.labels.setdefault(line.texts["label"].strip(), len(self.labels))]]


class VitDataLoader(MediaLoader):
    """Serves each image as patches, with its class."""

    record_shapes = ("np",)

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        ((stored,),) = items
        label = self.dataset.about["labels"][stored] if self.dataset.about else str(stored)
        image = image_text(path, self.model, self.augmenting(rng))
        return Example({"src": image}, {"cls": Answers.of_sequence(label_number(self, label))})

    def record_items(self, record: Record) -> list[Ints]:
        return [np.array(record[:1])]


class VitTrainer(ClsTrainer):
    """Trains the classification head on patches."""

    reads = ("patch",)
    unit = "patches"
