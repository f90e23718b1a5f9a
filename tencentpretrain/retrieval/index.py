"""The index file: a vector and the text of each passage, and which model's queries fit. See docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.data.columns import ColumnsWriter, Format, open_columns
from tencentpretrain.files.text import check_file

INDEX = Format("index", b"\x89TPINDX\n", 1, "copy or build it again")
_BLOCK_ROWS = 1 << 14


class Passage(NamedTuple):
    """A passage is the unit that a search returns."""

    id: str
    title: str
    text: str


class IndexWriter(ColumnsWriter):
    """Spools passages and their vectors to disk, until `write` joins them into an index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(INDEX, folder)
        self.vectors, self.faiss = self.new_column(dtype="<f2"), self.new_column(dtype="|u1")
        self._passages, self._ends = self.new_column(dtype="|u1"), self.new_column([0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[Passage]:
        lines = iter(self._passages.spooled().readline, b"")
        return (Passage(*json.loads(line)) for line in lines)

    def add_passage(self, passage: Passage) -> None:
        """Append a passage as a line of JSON, and note where it ends."""
        self._passages.write(np.frombuffer(f"{json.dumps(passage, ensure_ascii=False)}\n".encode(), np.uint8))
        self._ends.extend([len(self._passages)])

    def write(self, file: BinaryIO, about: Mapping[str, Any]) -> None:
        """Write the whole index, with `about` as its description."""
        columns = {"vectors": self.vectors, "passages": self._passages, "ends": self._ends, "faiss": self.faiss}
        self.write_columns(file, columns, about)


class Index:
    """Reads passages and vectors from an index file, without loading it whole."""

    def __init__(self, path: str) -> None:
        self.path = check_file(path)
        self.about, self._columns, _ = open_columns(self.path, INDEX, ("vectors", "passages", "ends", "faiss"))
        self.width = len(self._columns["vectors"]) // max(1, len(self))

    def __len__(self) -> int:
        return len(self._columns["ends"]) - 1

    def passage(self, row: int) -> Passage:
        """Read the id, title and text that are stored at `row`."""
        start, stop = self._columns["ends"].read(row, row + 2).tolist()
        return Passage(*json.loads(self._columns["passages"].view(start, stop).tobytes()))

    def vectors(self, start: int, stop: int) -> Tensor:
        """Return the vectors of the rows from `start` up to `stop`, in fp32."""
        stored = self._columns["vectors"].view(start * self.width, stop * self.width)
        return torch.tensor(stored).view(-1, self.width).float()

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield all vectors in blocks, each after the row at which it starts."""
        return ((start, self.vectors(start, start + _BLOCK_ROWS)) for start in range(0, len(self), _BLOCK_ROWS))

    @property
    def faiss_bytes(self) -> np.ndarray:
        """These bytes hold the serialised FAISS index; there are none if it was built without one."""
        return self._columns["faiss"].view(0, len(self._columns["faiss"]))
