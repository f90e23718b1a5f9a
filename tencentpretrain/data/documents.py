"""Mark where documents end while a dataset is written, and drop those that repeat an earlier one."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, TypeVar

import numpy as np

from tencentpretrain.data.store import DatasetWriter


class _HasTexts(Protocol):
    @property
    def texts(self) -> Mapping[str, str]: ...


AnyLine = TypeVar("AnyLine", bound=_HasTexts)


class Documents:
    """One way to divide a writer's examples into documents."""

    def __init__(self, writer: DatasetWriter) -> None:
        self._writer, self._start = writer, 0
        self.offsets = writer.new_column([0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def watch(self, lines: Iterable[AnyLine]) -> Iterable[AnyLine]:
        """Pass on the lines of the next document."""
        return lines

    def end(self) -> bool:
        """End the document, and say whether it counts: one that gave no example does not."""
        start, self._start = self._start, self._writer.examples_num
        if self._start > start:
            self.offsets.extend((self._start,))
        return self._start > start


class HashedDocuments(Documents):
    """Also spools a 64-bit hash of each document's text. They come into memory only to be compared, at the end."""

    def __init__(self, writer: DatasetWriter) -> None:
        super().__init__(writer)
        self._hashes = writer.new_column()

    def watch(self, lines: Iterable[AnyLine]) -> Iterator[AnyLine]:
        self._hash = hashlib.blake2b(digest_size=8)
        for line in lines:
            self._hash.update(repr(sorted(line.texts.items())).encode())
            yield line

    def end(self) -> bool:
        if counts := super().end():
            self._hashes.extend((int.from_bytes(self._hash.digest()),))
        return counts

    def drop_repeats(self) -> np.ndarray:
        """Remove from the writer each document that repeats an earlier one. Return whether each was kept."""
        is_first = _is_first(self._hashes.values())
        if not is_first.all():
            edges = np.flatnonzero(np.diff(is_first, prepend=False, append=False))
            self._writer.keep(self.offsets, edges.reshape(-1, 2))
        return is_first


def _is_first(hashes: np.ndarray) -> np.ndarray:
    """This takes 20 bytes per hash, where np.unique would take over 32."""
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    is_first = np.ones(len(hashes), bool)
    is_first[order[1:]] = hashes[1:] != hashes[:-1]
    return is_first
