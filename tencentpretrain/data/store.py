"""The dataset file: documents of examples of items of tokens, read as needed. docs/formats.md has the layout."""

import bisect
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, cast

from tencentpretrain.batch import Ints
from tencentpretrain.data.columns import ColumnsWriter, ColumnWriter, Format, Numbers, open_columns

DATASET = Format("dataset", b"\x89TPDATA\n", 1, "copy or preprocess it again")
_COLUMNS = ("tokens", "items", "examples", "documents")


class DatasetAbout(TypedDict, total=False):
    """What a dataset's header says about it. The original's and Megatron's files say nothing."""

    settings: dict[str, Any]  # A DataConfig.
    tokenizer: dict[str, Any]
    tgt_tokenizer: dict[str, Any]
    labels: list[str]
    directory: str  # The paths of images and recordings start there.
    held_out_documents: int  # The last ones, from a folder's val/.


class DatasetWriter(ColumnsWriter):
    """Collects examples in spools, and then writes them as a dataset file."""

    def __init__(self, folder: Path) -> None:
        super().__init__(DATASET, folder)
        self.tokens = self.new_column()
        self._items, self._examples = self.new_column([0]), self.new_column([0])

    @property
    def examples_num(self) -> int:
        """Count the examples added so far."""
        return len(self._examples) - 1

    def add_example(self, items: Iterable[Sequence[int]]) -> None:
        """Append one example, given as its runs of ids."""
        for item in items:
            self.tokens.extend(item)
            self._items.extend((len(self.tokens),))
        self._examples.extend((len(self._items) - 1,))

    def keep(self, documents: ColumnWriter, runs: Ints) -> None:
        """Drop all documents but those in `runs` [R, 2], which must rise and not touch, and are used up."""
        for offsets in (documents, self._examples, self._items):
            offsets.keep(runs, holds_offsets=True)
        self.tokens.keep(runs, holds_offsets=False)

    def write(self, file: BinaryIO, documents: ColumnWriter, about: DatasetAbout) -> None:
        """Write the file. `documents` holds offsets into the examples; `about` goes into the header."""
        self._examples.is_rising = documents.is_rising = True  # Not the items, which may be empty.
        columns = self.tokens, self._items, self._examples, documents
        self.write_columns(file, dict(zip(_COLUMNS, columns, strict=True)), about)


class Dataset:
    """Reads a dataset file. Items, examples and documents are each offsets into the column before."""

    tokens: Numbers
    items: Numbers
    examples: Numbers
    documents: Numbers

    def __init__(self, path: Path) -> None:
        self.path = path
        about, columns, self.fingerprint = open_columns(path, DATASET, _COLUMNS)
        self.about = cast(DatasetAbout, about)
        self.tokens, self.items, self.examples, self.documents = (columns[name] for name in _COLUMNS)

    @property
    def documents_num(self) -> int:
        """Count the documents, which are one fewer than their offsets."""
        return len(self.documents) - 1

    def examples_of(self, documents: range) -> range:
        """Return the examples that these documents hold."""
        return range(self.documents[documents.start], self.documents[documents.stop])

    def document_of(self, example: int) -> int:
        """Return the document that holds an example."""
        return bisect.bisect_right(self.documents, example) - 1

    def item(self, index: int) -> Ints:
        """Return the tokens of one item."""
        return self.tokens.read(*self.items.read(index, index + 2).tolist())

    def example(self, index: int) -> list[Ints]:
        """Return the items of one example."""
        first, end = self.examples.read(index, index + 2).tolist()
        edges = self.items.read(first, end + 1).tolist()
        tokens = self.tokens.read(edges[0], edges[-1])
        return [tokens[start - edges[0] : stop - edges[0]] for start, stop in pairwise(edges)]
