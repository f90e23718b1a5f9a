"""The index file: the text, vector and terms of each passage, and which model's queries fit. See docs/formats.md."""

import functools
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.data.collection import Document
from tencentpretrain.data.columns import ColumnsWriter, Format, open_columns
from tencentpretrain.data.cutting import Passage
from tencentpretrain.data.matches import key_of
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import check_file
from tencentpretrain.retrieval import bm25
from tencentpretrain.retrieval.terms import Terms

logger = logging.getLogger(__name__)

INDEX = Format("index", b"\x89TPINDX\n", 2, "copy or build it again")
ROW, NUMBERED_ROW = 0, 1
_BLOCK_ROWS = 1 << 14
_MOST_HELD_VALUES = 1 << 28  # Up to 1 GiB of vectors stay in memory between queries.


def path_key(document: Document) -> int:
    """Return what an index keeps of the file that a document is, or else ROW or NUMBERED_ROW."""
    if document.real_path:
        return key_of(os.fsencode(document.real_path)) % 2**64
    return NUMBERED_ROW if document.is_numbered else ROW


def searched_text(passage: Passage) -> str:
    """Return the text whose words are matched."""
    return f"{passage.title} {passage.text}".strip()


class IndexWriter(ColumnsWriter):
    """Spools passages and their vectors to disk, until `write` joins them into an index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(INDEX, folder)
        self.vectors, self.faiss = self.new_column(dtype="<f2"), self.new_column(dtype="|u1")
        self._passages, self._ends = self.new_column(dtype="|u1"), self.new_column([0])
        self._document_ends, self._paths = self.new_column([0]), self.new_column()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[Passage]:
        lines = iter(self._passages.spooled().readline, b"")
        return (Passage(*json.loads(line)) for line in lines)

    @property
    def documents_num(self) -> int:
        """Count the documents that were added."""
        return len(self._paths)

    def add_document(self, passages: Iterable[Passage], path: int) -> None:
        """Append each passage as a line of JSON, and note where it ends. `path` is from `path_key`."""
        for passage in passages:
            self._passages.write(np.frombuffer(f"{json.dumps(passage, ensure_ascii=False)}\n".encode(), np.uint8))
            self._ends.extend([len(self._passages)])
        self._document_ends.extend([len(self)])
        self._paths.extend([path])

    def write(self, file: BinaryIO, about: Mapping[str, Any], terms: Terms) -> None:
        """Write the whole index, with `about` as its description."""
        columns = {"vectors": self.vectors, "passages": self._passages, "ends": self._ends, "faiss": self.faiss}
        columns |= {"document_ends": self._document_ends, "paths": self._paths}
        columns |= bm25.write_postings(self, map(searched_text, self), terms)
        self.write_columns(file, columns, {**about, "terms": terms.to_dict()})


class Index:
    """Reads an index file piece by piece. In version 1 each passage is a document, and there are no terms."""

    def __init__(self, path: str) -> None:
        self.path = check_file(path)
        self._status = self.path.stat()
        self.about, self._columns, _ = open_columns(self.path, INDEX, ("vectors", "passages", "ends", "faiss"))
        self._is_version_1 = "terms" not in self.about
        if not self._is_version_1 and not self._columns.keys() >= {"document_ends", "paths", *bm25.COLUMNS}:
            raise InputError(f"{self.path}: the index lacks a column; {INDEX.remedy}")
        self.width = len(self._columns["vectors"]) // max(1, len(self))
        self._held_blocks: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._columns["ends"]) - 1

    def is_at(self, path: Path) -> bool:
        """Tell whether the path still names the file that was opened."""
        return os.path.samestat(self._status, path.stat())

    def passage(self, row: int) -> Passage:
        """Read the passage that is stored at `row`."""
        start, stop = self._columns["ends"].read(row, row + 2).tolist()
        fields = json.loads(self._columns["passages"].view(start, stop).tobytes())
        if self._is_version_1:
            fields += [0, len(fields[2])]
        return Passage(*fields)

    @functools.cached_property
    def document_ends(self) -> np.ndarray:
        """The passages of document `n` are the rows from the value at `n` up to the next."""
        if self._is_version_1:
            return np.arange(len(self) + 1)
        return self._columns["document_ends"].read(0, len(self._columns["document_ends"]))

    def document_ids(self) -> list[str]:
        """Read the id of each document."""
        return [self.passage(row).id for row in self.document_ends[:-1].tolist()]

    def document_paths(self) -> list[int]:
        """Read the `path_key` of each document."""
        if self._is_version_1:
            return [ROW] * len(self)
        return self._columns["paths"].view(0, len(self._columns["paths"])).tolist()

    def vectors(self, start: int, stop: int) -> Tensor:
        """Return the vectors of the rows from `start` up to `stop`, in fp32."""
        stored = self._columns["vectors"].view(start * self.width, stop * self.width)
        return torch.tensor(stored).view(-1, self.width).float()

    def vectors_at(self, rows: Iterable[int]) -> Tensor:
        """Return the vectors of these rows, of which there may be none."""
        parts = [self._columns["vectors"].view(row * self.width, (row + 1) * self.width) for row in rows]
        return torch.from_numpy(np.array(parts, np.float16)).view(-1, self.width).float()

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield all vectors in blocks, each after the row at which it starts."""
        for start in range(0, len(self), _BLOCK_ROWS):
            if (block := self._held_blocks.get(start)) is None:
                block = self.vectors(start, start + _BLOCK_ROWS)
            if start * self.width < _MOST_HELD_VALUES:
                self._held_blocks[start] = block
            yield start, block

    @property
    def faiss_bytes(self) -> np.ndarray:
        """These bytes hold the serialised FAISS index; there are none if it was built without one."""
        return self._columns["faiss"].view(0, len(self._columns["faiss"]))

    @property
    def has_faiss(self) -> bool:
        """Tell whether it was built with --faiss."""
        return len(self._columns["faiss"]) > 0

    @functools.cached_property
    def bm25(self) -> bm25.Bm25:
        """Score the passages by their words."""
        if not self._is_version_1:
            return bm25.Bm25(self._columns, Terms(**self.about["terms"]))
        logger.info("%s: is of version 1, so its terms are counted now; --append would store them", self.path)
        terms = Terms.of_language("auto", self._texts())
        with tempfile.TemporaryDirectory() as folder, ColumnsWriter(INDEX, Path(folder)) as writer:
            with Path(folder, "terms").open("wb") as file:
                writer.write_columns(file, bm25.write_postings(writer, self._texts(), terms), {})
            return bm25.Bm25(open_columns(Path(folder, "terms"), INDEX, bm25.COLUMNS).columns, terms)

    def _texts(self) -> Iterator[str]:
        return (searched_text(self.passage(row)) for row in range(len(self)))
