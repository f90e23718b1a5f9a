"""The dataset file: documents of examples of items of tokens, memory-mapped. docs/formats.md has the layout.

Opening costs the same at any size: nothing is read, or checked, until an example needs it.
"""

import contextlib
import hashlib
import json
import mmap
import struct
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.errors import InputError

MAGIC = b"\x89TPDATA\n"
VERSION = 1
_PREFIX = struct.Struct("<8sIII")  # Magic, version, length of the header, its CRC-32.
_BLOCK = 1 << 16  # Values per checksum.


class ColumnWriter:
    """Spools values to a nameless file, since their count and the narrowest type that holds them are not yet known."""

    def __init__(self, spool: BinaryIO, first: Iterable[int] = ()) -> None:
        self._spool, self._buffer = spool, array("Q", first)
        self._spooled = self._largest = 0
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return self._spooled + len(self._buffer)

    def extend(self, values: Iterable[int]) -> None:
        self._buffer.extend(values)
        if len(self._buffer) >= _BLOCK:
            self._flush()

    def describe(self, is_offsets: bool) -> dict[str, Any]:
        self._flush()
        # Rising offsets that end at their own count are 0, 1, 2, ..., and need no storing.
        is_range = is_offsets and self._largest == len(self) - 1
        dtype = None if is_range else np.min_scalar_type(self._largest).newbyteorder("<").str
        return {"count": len(self), "dtype": dtype, "sha256": self._digest.hexdigest()}

    def copy_to(self, file: BinaryIO, dtype: str) -> None:
        self._spool.seek(0)
        checksums = []
        while block := self._spool.read(8 * _BLOCK):
            narrow = np.frombuffer(block, "<u8").astype(dtype).tobytes()
            checksums.append(zlib.crc32(narrow))
            file.write(narrow)
        file.write(np.array(checksums, "<u4").tobytes())

    def _flush(self) -> None:
        values = np.array(self._buffer, "<u8")
        self._largest = max(self._largest, int(values.max(initial=0)))
        self._digest.update(values.data)
        self._spool.write(values.data)
        self._spooled += len(values)
        del self._buffer[:]


class DatasetWriter(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self.tokens = self.new_column()
        self._items, self._examples = self.new_column([0]), self.new_column([0])

    def new_column(self, first: Iterable[int] = ()) -> ColumnWriter:
        return ColumnWriter(self.enter_context(tempfile.TemporaryFile(dir=self._folder)), first)

    @property
    def examples_num(self) -> int:
        return len(self._examples) - 1

    def add_example(self, items: Iterable[Sequence[int]]) -> None:
        for item in items:
            self.tokens.extend(item)
            self._items.extend((len(self.tokens),))
        self._examples.extend((len(self._items) - 1,))

    def write(self, file: BinaryIO, documents: ColumnWriter, about: Mapping[str, Any]) -> None:
        """`documents` holds offsets into the examples; `about` goes into the header."""
        columns = {"tokens": self.tokens, "items": self._items, "examples": self._examples, "documents": documents}
        # An item may be empty, so its offsets need not rise.
        layout = {name: column.describe(name in ("examples", "documents")) for name, column in columns.items()}
        header = json.dumps({**about, "columns": layout}, ensure_ascii=False, separators=(",", ":")).encode()
        file.write(_PREFIX.pack(MAGIC, VERSION, len(header), zlib.crc32(header)) + header)
        for name, column in columns.items():
            if dtype := layout[name]["dtype"]:
                file.write(bytes(-file.tell() % 8))
                column.copy_to(file, dtype)


class Column:
    """Reads values, checking each block's checksum when it is first touched."""

    def __init__(self, path: Path, buffer: mmap.mmap, start: int, count: int, dtype: str | None) -> None:
        self._path, self._count, self._values, self.end = path, count, None, start
        if dtype:
            start += -start % 8
            self._values = np.frombuffer(buffer, dtype, count, start)
            self._checksums = np.frombuffer(buffer, "<u4", -(-count // _BLOCK), start + self._values.nbytes)
            self._is_checked = bytearray(len(self._checksums))
            self.end = start + self._values.nbytes + self._checksums.nbytes

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> Ints:
        if self._values is None:
            return np.arange(start, stop)
        for block in range(start // _BLOCK, -(-stop // _BLOCK)):
            if not self._is_checked[block]:
                if zlib.crc32(self._values[block * _BLOCK : (block + 1) * _BLOCK].data) != self._checksums[block]:
                    raise InputError(f"{self._path}: is damaged (a checksum fails); copy or preprocess it again")
                self._is_checked[block] = True
        return self._values[start:stop].astype(np.int64)


class Dataset:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            _, version, length, checksum = _PREFIX.unpack_from(buffer)
            if version > VERSION:
                raise InputError(f"{path}: has dataset format version {version}, newer than this release's {VERSION}")
            header = buffer[_PREFIX.size : _PREFIX.size + length]
            if zlib.crc32(header) != checksum:
                raise ValueError("bad header")
            self.about: dict[str, Any] = json.loads(header)
            self.tokens, self.items, self.examples, self.documents = self._columns(buffer, _PREFIX.size + length)
        except (struct.error, ValueError, KeyError, TypeError, OverflowError) as error:
            raise InputError(f"{path}: the dataset is truncated or damaged; copy or preprocess it again") from error
        self.fingerprint = hashlib.sha256(header).hexdigest()

    @property
    def documents_num(self) -> int:
        return len(self.documents) - 1

    def examples_of(self, documents: range) -> range:
        return range(self.documents[documents.start], self.documents[documents.stop])

    def item(self, index: int) -> Ints:
        return self.tokens.read(*self.items.read(index, index + 2).tolist())

    def example(self, index: int) -> list[Ints]:
        """The items of one example."""
        return [self.item(item) for item in range(*self.examples.read(index, index + 2).tolist())]

    def _columns(self, buffer: mmap.mmap, start: int) -> Iterator[Column]:
        for name in ("tokens", "items", "examples", "documents"):
            layout = self.about["columns"][name]
            column = Column(self.path, buffer, start, layout["count"], layout["dtype"])
            start = column.end
            yield column
