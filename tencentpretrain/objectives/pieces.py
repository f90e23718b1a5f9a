"""Shared by the objectives that frame each line as CLS text SEP and cut it into pieces."""

import bisect
from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np

from tencentpretrain.batch import Layout
from tencentpretrain.data.example import Example, Text
from tencentpretrain.data.legacy import LegacyDataset
from tencentpretrain.data.megatron import Arrangement, MegatronFiles
from tencentpretrain.data.store import Dataset
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, Recipe


class PieceDataset(DatasetBuilder):
    """Stores each line in pieces of a row, or whole with `full_sentences`."""

    settings: ClassVar[tuple[str, ...]] = ("full_sentences", "isolate_documents")
    surplus: ClassVar[int] = 0
    """Ids in a piece that are only labels, not input."""

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            ids = [*self.opening, *line.ids["text"], self.sep]
            # Full rows are cut by the loader, from each split's own tokens.
            size = len(ids) if self.config.full_sentences else self.config.seq_length + self.surplus
            yield from ([ids[start : start + size]] for start in range(0, len(ids) - self.surplus, size))

    @classmethod
    def arrange(cls, files: MegatronFiles, recipe: Recipe) -> Arrangement:
        runs, sep = np.flatnonzero(files.text.sizes), recipe.tokenizer.special("sep")
        # Megatron's --append-eod has marked the ends already.
        is_framed = files.text.read(files.sentences(files.documents[0])[-1], -1)[0] == sep
        opening, closing = ((), ()) if is_framed else (tuple(recipe.tokenizer.opening), (sep,))
        lengths = files.lengths(runs) + len(opening + closing)
        size = lengths.max() if recipe.config.full_sentences else recipe.config.seq_length + cls.surplus
        pieces = np.ceil(lengths / size).astype(np.int64)
        starts = np.repeat(lengths.cumsum() - lengths, pieces) + size * Layout.of(pieces).positions.numpy()
        items = np.append(starts, lengths.sum())
        examples = np.flatnonzero(np.diff(items) > cls.surplus)  # A lone last id predicts nothing.
        first_runs = np.append(runs.searchsorted(files.text.bounds[files.documents]), len(runs))
        documents = examples.searchsorted(np.append(0, pieces.cumsum())[first_runs])
        return Arrangement(runs, np.append(examples, len(starts)), documents, items, opening, closing)


class PieceLoader(CorpusLoader):
    """Serves the stored pieces or, with `full_sentences`, cuts full rows across lines."""

    def __init__(self, dataset: Dataset | LegacyDataset, documents: range, recipe: Recipe) -> None:
        super().__init__(dataset, documents, recipe)
        self._starts: range | None = None  # Of the full rows, in the stream of tokens.
        if isinstance(dataset, Dataset) and self.config.full_sentences:
            start, self._stop = (dataset.items[dataset.examples[at]] for at in (self.indices.start, self.indices.stop))
            size = self.seq_length + self.record_surplus
            # As in the original, a language model drops the short remainder and a masked one keeps it.
            self._starts = range(start, self._stop - (size - 1) * self.record_surplus, size)

    def __len__(self) -> int:
        return super().__len__() if self._starts is None else len(self._starts)

    def from_store(self, dataset: Dataset, index: int, rng: np.random.Generator) -> Example:
        if self._starts is None:
            return super().from_store(dataset, index, rng)
        start = self._starts[index]
        example = self.from_items([dataset.tokens.read(start, min(start + self._starts.step, self._stop))], rng)
        if not self.config.isolate_documents or "tgt" in example.streams:
            return example
        # Each document's part becomes a sequence of its own; the labels' positions count on through them.
        ids = example.texts("src")[0].ids

        def start_of(document: int) -> int:
            return dataset.items[dataset.examples[dataset.documents[document]]]

        first, end = (bisect.bisect_right(self.documents, at, key=start_of) for at in (start, start + len(ids) - 1))
        cuts = [start_of(document) - start for document in self.documents[first:end]]
        return Example({"src": list(map(Text, np.split(ids, cuts)))}, example.labels)
