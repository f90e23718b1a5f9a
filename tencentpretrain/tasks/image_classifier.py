"""Classification of images: with a trained head, or by the captions that a CLIP model finds nearest."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.settings import Source
from tencentpretrain.config.tasks import ZeroShotConfig
from tencentpretrain.data.example import Answers, Example, collate
from tencentpretrain.data.labels import LabelSet, read_label_ids
from tencentpretrain.data.media.images import image_text, open_image
from tencentpretrain.data.media.listing import media_rows
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.targets.contrastive import ContrastiveTarget
from tencentpretrain.tasks.base import Cells, Item, Result
from tencentpretrain.tasks.class_scores import accuracy
from tencentpretrain.tasks.classifier import ClassifierTask

logger = logging.getLogger(__name__)


class ImageClassifierTask(ClassifierTask):
    """Picks one class for the image at each row's path."""

    name = "image_classifier"
    inputs = ("path",)
    optional_inputs = ()
    reads = ("patch",)

    def restore(self) -> None:
        if "target.cls.linear_2.weight" in self.source.tensors:  # vit pre-training is classification too.
            self.target, self.class_layer = "cls", "target.cls.linear_2.weight"
        super().restore()

    def model_config(self, **decided: Any) -> ModelConfig:
        if self.is_original and self.target == "classifier" and not self.settings.is_typed("image_preprocess"):
            self.settings.mark_needless(["image_preprocess"], "the original's classifier only resizes")
            decided["image_preprocess"] = ()
        elif self.settings.source_of("image_preprocess") is Source.DEFAULT:
            decided["image_preprocess"] = ("normalize",)  # The original's script does not crop either.
        parts = self.source.described.embedding
        decided["embedding"] = tuple("patch" if part == "masked_patch" else part for part in parts)
        return super().model_config(**decided)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        labels = self.answers(cells) if "label" in cells else {}
        if not self.training:
            return Item(cells, [self._example(cells["path"], labels, None)])
        open_image(cells["path"])
        return Item(cells, [functools.partial(self._example, cells["path"], labels)])

    def _example(self, path: str, labels: dict[str, Answers], rng: np.random.Generator | None) -> Example:
        return Example({"src": image_text(path, self.config, rng)}, labels)


class ZeroShotTask(ClassifierTask):
    """Picks the class whose captions are nearest to the image, untrained. Given labels, it logs the accuracy."""

    name = "zero_shot"
    target = "clr"
    inputs = ("path",)
    reads = ("text", "patch")
    needs_dual = True
    has_general_head = True

    def restore(self) -> None:
        classes = self.group(ZeroShotConfig)
        if bool(classes.class_names) == bool(classes.label2id_path):
            raise InputError("give either --class_names or --label2id_path")
        if lacking := [template for template in classes.templates if "{}" not in template]:
            raise InputError(f"the template {lacking[0]!r} has no {{}} for the name of the class")
        self.labels = LabelSet(read_label_ids(classes.label2id_path) if classes.label2id_path else classes.class_names)
        self._captions: Tensor | None = None
        spellings: dict[bytes, str] = {}
        for name in self.labels.names:
            ids = self._captions_of(name)[0].texts("src_0")[0].ids
            if (twin := spellings.setdefault(ids.tobytes(), name)) != name:
                raise InputError(f"the classes {twin!r} and {name!r} are the same to this model's vocabulary")
            if self.tokenizer.find_special("unk") in self.tokenizer.encode(name):
                logger.warning("The class %r has a word that this model's vocabulary lacks", name)
        self._image_side = self.config.side(1)

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        return media_rows(path, ["path"], ["label"], tally, self.reading)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        gold = None
        if label := cells.get("label", "").strip():  # A name, or its number.
            labels = self.labels if self.labels.find(label) is not None else LabelSet.numbered(len(self.labels))
            gold = labels.number(label)
        return Item(cells, [Example({"src_1": image_text(cells["path"], self._image_side, None)}, {})], gold)

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        clip = cast(Model, model)
        head = cast(ContrastiveTarget, clip.targets["clr"])

        def vectors(own: Batch, side: int) -> Tensor:
            pooled = clip.pooled(own.streams[f"src_{side}"], f"src_{side}", head.poolings[side])
            return head.vectors(pooled, side).float()

        if self._captions is None:
            batches = (collate(self._captions_of(name)).to(head.logit_scale.device) for name in self.labels.names)
            self._captions = torch.nn.functional.normalize(torch.stack([vectors(one, 0).mean(0) for one in batches]))
        return (head.logit_scale.exp() * vectors(batch, 1) @ self._captions.T).float().cpu().unbind()

    def observed(self, results: Iterator[Result]) -> Iterator[Result]:
        is_right = []
        for result in results:
            if result.item.notes is not None:
                is_right.append(int(result.outputs[0].argmax()) == result.item.notes)
            yield result
        if is_right:
            accuracy(is_right)

    def _captions_of(self, name: str) -> list[Example]:
        captions = (one.replace("{}", name.replace("_", " ")) for one in self.group(ZeroShotConfig).templates)
        return [Example({"src_0": self.frame([caption], Tally())[0]}, {}) for caption in captions]
