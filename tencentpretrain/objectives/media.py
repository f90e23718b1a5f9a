"""Shared by the objectives that read images or recordings. A dataset holds their paths, as bytes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor

from tencentpretrain.batch import Batch, Ints
from tencentpretrain.checkpoint.image_tokenizer import ImageTokenizer
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Example
from tencentpretrain.data.legacy import LegacyDataset, Record
from tencentpretrain.data.media.images import open_image
from tencentpretrain.data.media.listing import locate
from tencentpretrain.data.store import Dataset
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, Recipe


class MediaDataset(DatasetBuilder):
    """An example is its path, then its caption between special tokens."""

    format = CorpusFormat("text TAB path", ("text", "path"), has_media=True)
    checks_files = True

    def encode(self, texts: dict[str, str]) -> dict[str, list[int]]:
        ids = self.inspect(texts["path"]) if self.checks_files else {}
        ids["path"] = list(os.fsencode(texts["path"]))
        if "text" in texts:
            ids["text"] = self.recipe.tokenizer.encode(texts["text"])
        return ids

    def inspect(self, path: str) -> dict[str, list[int]]:
        """Decode the file now, so that it cannot stop a run later."""
        open_image(path)
        return {}

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            yield [line.ids["path"], self.framed(self.opening, line)]

    def framed(self, opening: list[int], line: Line) -> list[int]:
        """Return the caption between `opening` and SEP, cut to fit a row."""
        return [*opening, *self.cut(line.ids["text"], self.config.seq_length - len(opening) - 1), self.sep]


class MediaLoader(CorpusLoader):
    """Finds each example's file, and leaves the reading of it to `from_file`."""

    record_shapes: ClassVar[tuple[str, ...]] = ("XLp",)
    reads_media = True

    def __init__(self, dataset: Dataset | LegacyDataset, documents: range, recipe: Recipe) -> None:
        super().__init__(dataset, documents, recipe)
        assert recipe.model is not None
        self.model = recipe.model
        # The files may have moved along with the dataset.
        self._folders = [Path(dataset.about.get("directory", "")), Path(), dataset.path.parent]

    def example(self, index: int, rng: np.random.Generator) -> Example:
        return self.from_file(*self.entry(index), rng)

    def from_file(self, path: str, items: list[Ints], rng: np.random.Generator) -> Example:
        """Make an example from a file and the items that were stored with its path."""
        raise NotImplementedError

    def entry(self, index: int) -> tuple[str, list[Ints]]:
        """Return an example's file, and its other items."""
        if isinstance(self.dataset, Dataset):
            spelled, *items = self.dataset.example(self.indices[index])
            return locate(os.fsdecode(bytes(spelled.tolist())), self._folders), items
        record = self.dataset.record(self.indices[index])
        return locate(record[-1], self._folders), self.record_items(record)

    def record_items(self, record: Record) -> list[Ints]:
        """Return the items besides the path from a record of the original's."""
        return [np.array(record[0][0], np.int64)]

    def augmenting(self, rng: np.random.Generator) -> np.random.Generator | None:
        """Return `rng` in training, and otherwise None, which turns augmentation off."""
        return rng if self.recipe.training else None

    @property
    def image_tokenizer(self) -> ImageTokenizer:
        """Return the model that codes images. Only objectives with `has_image_codes` have one."""
        assert self.recipe.image_tokenizer is not None
        return self.recipe.image_tokenizer

    def codes_of(self, batch: Batch) -> Tensor:
        """Encode the batch's images as [B, codes]."""
        pixels = batch.streams["src"].media
        assert pixels is not None
        return self.image_tokenizer.encode(pixels)
