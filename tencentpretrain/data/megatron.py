"""Megatron's .bin and .idx pairs, read where they lie.

They hold bare sentences. An objective says how those form its examples (an `Arrangement`), and `MegatronDataset` then
answers as one of our datasets would, so the loaders need not know the difference.
"""

import hashlib
import logging
import struct
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.columns import Numbers
from tencentpretrain.data.store import Dataset, DatasetAbout
from tencentpretrain.errors import InputError
from tencentpretrain.files.held import HeldFile
from tencentpretrain.files.text import check_file

logger = logging.getLogger(__name__)

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type of the ids, items, documents + 1.
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_HASHED_BYTES = 1 << 20


def find_pair(name: str) -> Path | None:
    """Return the .idx file, given it, its .bin or their common prefix; None if there is none."""
    path = Path(name)
    index = path.with_suffix(".idx") if path.suffix in (".bin", ".idx") else Path(f"{name}.idx")
    return index if index.is_file() and (path.suffix in (".bin", ".idx") or not path.exists()) else None


class IndexedFile:
    """One pair of files, whose index is checked and held in memory."""

    def __init__(self, index: Path) -> None:
        self.path, data = check_file(index), check_file(index.with_suffix(".bin"))
        index_file, self._data = HeldFile(index), HeldFile(data)
        header = index_file.read(0, _HEADER.size)
        if not header.startswith(MAGIC) or len(header) < _HEADER.size:
            raise InputError(f"{index}: is not a Megatron index of the mmap kind; write it with --dataset-impl mmap")
        _, version, code, items, bounds = _HEADER.unpack(header)
        if version != 1 or code not in _ID_TYPES:
            raise InputError(f"{index}: has version {version} and type {code}; only version 1 with whole ids is known")
        if index_file.size != _HEADER.size + 12 * items + 8 * bounds:
            raise InputError(f"{index}: is truncated or damaged: its size is at odds with its header")
        if not items or not self._data.size:
            raise InputError(f"{data}: is empty")
        raw = index_file.read(0, index_file.size)
        self.sizes = np.frombuffer(raw, "<i4", items, _HEADER.size).astype(np.int64)
        self.pointers = np.frombuffer(raw, "<i8", items, _HEADER.size + 4 * items).copy()
        self.bounds = np.frombuffer(raw, "<i8", bounds, _HEADER.size + 12 * items).copy()
        self.dtype = np.dtype(_ID_TYPES[code])
        covers_items = bounds > 0 and (self.bounds[0], self.bounds[-1]) == (0, items)
        is_ordered = covers_items and (self.bounds[1:] >= self.bounds[:-1]).all()
        if not is_ordered or self.sizes.min() < 0 or self.pointers.min() < 0:
            raise InputError(f"{index}: is damaged: its lengths or document boundaries are impossible")
        if (self.pointers > self._data.size - self.sizes * self.dtype.itemsize).any():
            raise InputError(f"{data}: is truncated, or does not belong to {index.name}")
        tail = max(0, self._data.size - _HASHED_BYTES)
        parts = raw, self._data.read(0, _HASHED_BYTES), self._data.read(tail, _HASHED_BYTES)
        self.fingerprint = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()

    def read(self, item: int, start: int = 0, stop: int | None = None) -> Ints:
        """Return the ids of an item, or a slice of them."""
        start, stop, _ = slice(start, stop).indices(self.sizes[item])
        width = self.dtype.itemsize
        data = self._data.read(int(self.pointers[item]) + start * width, (stop - start) * width)
        return np.frombuffer(data, self.dtype).astype(np.int64)

    def document(self, number: int) -> list[Ints]:
        """Return the items of a document."""
        return [self.read(item) for item in range(*self.bounds[number : number + 2])]


class Arrangement(NamedTuple):
    """The stream of tokens is `runs` end to end; the rest are a dataset's columns of offsets."""

    runs: Ints  # Items of the text. Below zero, ~run is the document whose title stands there.
    examples: Ints
    documents: Ints
    items: Ints | None = None  # None makes each run an item.
    opening: tuple[int, ...] = ()  # Around each run.
    closing: tuple[int, ...] = ()


def arrange_examples(documents: Iterable[Iterable[Sequence[int]]]) -> Arrangement:
    """Build an arrangement from each document's examples, each given as its runs."""
    runs, examples, ends = array("q"), array("q", [0]), array("q", [0])
    for document in documents:
        for example in document:
            runs.extend(example)
            examples.append(len(runs))
        ends.append(len(examples) - 1)
    return Arrangement(np.array(runs), np.array(examples), np.array(ends))


class MegatronFiles:
    """A text and perhaps its titles, before an objective has arranged them."""

    def __init__(self, index: Path, titles: str | None) -> None:
        self.path, self.text, self._titles_name = index, IndexedFile(index), titles
        self.about: DatasetAbout = {}  # The files say nothing about themselves.
        self.titles: IndexedFile | None = None
        self.documents = np.flatnonzero(np.diff(np.append(0, self.text.sizes.cumsum())[self.text.bounds]))
        """The numbers of those that are not empty."""
        self.documents_num = len(self.documents)

    @property
    def fingerprint(self) -> str:
        """Hash the text and the titles together."""
        files = filter(None, (self.text, self.titles))
        return hashlib.sha256("".join(file.fingerprint for file in files).encode()).hexdigest()

    def sentences(self, document: int) -> Ints:
        """Return the items of a document that are not empty."""
        start, stop = self.text.bounds[document : document + 2]
        return start + np.flatnonzero(self.text.sizes[start:stop])

    def open_titles(self) -> None:
        """Open the titles, if any. They go by their file's documents, so a split or empty one shifts no other."""
        twin = self.path.with_name("_title_".join(self.path.name.rsplit("_text_", 1)))
        index = find_pair(self._titles_name or str(twin))
        if self._titles_name and index is None:
            raise InputError(f"{self._titles_name}: no such pair of .bin and .idx files")
        if index is None or index == self.path:
            logger.warning("%s: has no titles; --titles_data_path names them", self.path)
            return
        self.titles = IndexedFile(index)
        if (own := len(self.titles.bounds) - 1) != (wanted := len(self.text.bounds) - 1):
            raise InputError(f"{index}: has {own} titles, but {self.path} has {wanted} documents")
        logger.info("%s: titles come from %s", self.path, index)

    def title(self, document: int) -> Ints:
        """Return the ids of a document's title, which are none without titles."""
        return np.concatenate([np.zeros(0, np.int64), *(self.titles.document(document) if self.titles else ())])

    def lengths(self, runs: Ints) -> Ints:
        """Count the tokens of each run, numbered as in an Arrangement."""
        lengths, is_title = self.text.sizes[np.maximum(runs, 0)], runs < 0
        lengths[is_title] = 0
        if self.titles:
            lengths[is_title] = np.diff(np.append(0, self.titles.sizes.cumsum())[self.titles.bounds])[~runs[is_title]]
        return lengths


class _Offsets(Numbers):
    def __init__(self, values: Ints) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def read(self, start: int, stop: int) -> Ints:
        return self._values[start:stop]


class _Tokens(Numbers):
    def __init__(self, files: MegatronFiles, plan: Arrangement, vocab_size: int) -> None:
        self._files, self._plan, self._vocab_size = files, plan, vocab_size
        self.offsets = np.append(0, (files.lengths(plan.runs) + len(plan.opening + plan.closing)).cumsum())

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def read(self, start: int, stop: int) -> Ints:
        runs = range(self.offsets.searchsorted(start, "right") - 1, self.offsets.searchsorted(stop))
        parts = [self._run(self._plan.runs[at], start - self.offsets[at], stop - self.offsets[at]) for at in runs]
        ids = np.concatenate([np.zeros(0, np.int64), *parts])
        size = self._vocab_size
        if len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise InputError(f"{self._files.path}: has the id {wrong[0]}, but the vocabulary has {size} tokens")
        return ids

    def _run(self, run: int, start: int, stop: int) -> Ints:
        """Only the wanted part is read, since an item may be a whole book."""
        if run < 0:
            return self._files.title(~run)[max(0, start) : stop]
        text, (opening, closing) = self._files.text, (np.array(ids, np.int64) for ids in self._plan[-2:])

        def part(offset: int) -> tuple[int, int]:
            return max(0, start - offset), max(0, stop - offset)

        body, end = text.read(run, *part(len(opening))), len(opening) + text.sizes[run]
        return np.concatenate([opening[slice(*part(0))], body, closing[slice(*part(end))]])


class MegatronDataset(Dataset):
    """Serves arranged Megatron files as a Dataset, without copying their tokens."""

    def __init__(self, files: MegatronFiles, plan: Arrangement, vocab_size: int) -> None:
        self.path, self.about, self.fingerprint = files.path, files.about, files.fingerprint
        self.tokens = tokens = _Tokens(files, plan, vocab_size)
        self.items = _Offsets(tokens.offsets if plan.items is None else plan.items)
        self.examples, self.documents = _Offsets(plan.examples), _Offsets(plan.documents)
