"""A versioned file of a JSON header and checksummed columns of numbers: the form of datasets and of indexes.

Opening costs the same at any size: nothing is read, or checked, until it is needed.
"""

import contextlib
import hashlib
import json
import mmap
import os
import struct
import tempfile
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.batch import Ints
from tencentpretrain.errors import InputError
from tencentpretrain.files.held import HeldFile

_PREFIX = struct.Struct("<8sIII")  # Magic, version, length of the header, its CRC-32.
_BLOCK = 1 << 16  # Values per checksum.
_CHECKSUM_BYTES = 4


class Format(NamedTuple):
    """Tells one kind of column file from the others."""

    name: str
    magic: bytes
    version: int
    remedy: str  # For a damaged file.


class ColumnWriter:
    """Spools values to a nameless file, since their count and the narrowest type that holds them are not yet known."""

    def __init__(self, spool: BinaryIO, first: Iterable[int], dtype: str | None) -> None:
        self._spool, self._buffer, self._dtype = spool, array("Q", first), dtype
        self._spooled = self._largest = 0
        self._digest = hashlib.sha256()
        self.is_rising = False
        """Whether each value is above the one before. If they end at their own count, they need no storing."""

    def __len__(self) -> int:
        return self._spooled + len(self._buffer)

    def extend(self, values: Iterable[int]) -> None:
        """Append whole numbers, which must not be negative."""
        self._buffer.extend(values)
        if len(self._buffer) >= _BLOCK:
            self._flush()

    def write(self, values: np.ndarray) -> None:
        """Append an array to a column of a fixed type."""
        values = np.ascontiguousarray(values, self._dtype or "<u8").reshape(-1)
        self._digest.update(values.data)
        self._spool.write(values.data)
        self._spooled += len(values)

    def spooled(self) -> mmap.mmap:
        """Map what `write` has taken so far."""
        self._spool.flush()
        return mmap.mmap(self._spool.fileno(), 0, access=mmap.ACCESS_READ)

    def values(self) -> np.ndarray:
        """Return a copy of all that `extend` has taken."""
        self._flush()
        self._spool.seek(0)
        return np.fromfile(self._spool, "<u8")

    def keep(self, runs: np.ndarray, holds_offsets: bool) -> None:
        """Keep only the values in `runs` [R, 2], which must rise and not touch. The spool is rewritten in place.

        Offsets are renumbered to match, and `runs` becomes the runs that they pointed to.
        """

        def old(start: int, stop: int) -> np.ndarray:
            return np.frombuffer(os.pread(self._spool.fileno(), 8 * (stop - start), 8 * start), "<i8")

        self._flush()
        self._spool.seek(0)  # Writing never overtakes reading.
        self._spooled, self._largest, self._digest = 0, 0, hashlib.sha256()
        if holds_offsets:
            self.extend((0,))
        kept = 0
        for run in runs:
            start, stop, shift = int(run[0]), int(run[1]), 0
            if holds_offsets:
                run[:] = old(start, start + 1)[0], old(stop, stop + 1)[0]
                start, stop, shift = start + 1, stop + 1, kept - run[0]
                kept += run[1] - run[0]
            for at in range(start, stop, _BLOCK):
                self.extend((old(at, min(at + _BLOCK, stop)) + shift).tolist())
        self._spool.truncate()

    def describe(self) -> dict[str, Any]:
        """Return the column's entry in the header. It has no dtype if the values need no storing."""
        self._flush()
        dtype = self._dtype
        is_range = self.is_rising and self._largest == len(self) - 1
        if dtype is None and not is_range:
            dtype = np.min_scalar_type(self._largest).newbyteorder("<").str
        return {"count": len(self), "dtype": dtype, "sha256": self._digest.hexdigest()}

    def copy_to(self, file: BinaryIO, dtype: str) -> None:
        """Write the values as `dtype`, and then the checksum of each block."""
        self._spool.seek(0)
        spooled, checksums = np.dtype(self._dtype or "<u8"), []
        while block := self._spool.read(spooled.itemsize * _BLOCK):
            narrow = np.frombuffer(block, spooled).astype(dtype).tobytes()
            checksums.append(crc32(narrow))
            file.write(narrow)
        file.write(np.array(checksums, "<u4").tobytes())

    def _flush(self) -> None:
        values = np.array(self._buffer, "<u8")
        self._largest = max(self._largest, int(values.max(initial=0)))
        self.write(values)
        del self._buffer[:]


class ColumnsWriter(contextlib.ExitStack):
    """Owns the spools of a file's columns, and deletes them on exit."""

    def __init__(self, format: Format, folder: Path) -> None:
        super().__init__()
        self._format, self._folder = format, folder

    def new_column(self, first: Iterable[int] = (), dtype: str | None = None) -> ColumnWriter:
        """Start a column with the values `first`. Without a dtype it gets the narrowest that fits."""
        return ColumnWriter(self.enter_context(tempfile.TemporaryFile(dir=self._folder)), first, dtype)

    def write_columns(self, file: BinaryIO, columns: Mapping[str, ColumnWriter], about: Mapping[str, Any]) -> None:
        """Write the whole file, with `about` in its header."""
        layout = {name: column.describe() for name, column in columns.items()}
        text = json.dumps({**about, "columns": layout}, ensure_ascii=False, separators=(",", ":"))
        header = text.encode(errors="surrogatepass")  # A path in it need not be UTF-8.
        file.write(_PREFIX.pack(self._format.magic, self._format.version, len(header), crc32(header)) + header)
        for name, column in columns.items():
            if dtype := layout[name]["dtype"]:
                file.write(bytes(-file.tell() % 8))
                column.copy_to(file, dtype)


class Numbers(Protocol):
    """A row of whole numbers that is read in runs."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Ints:
        """Return the values from `start` up to `stop`."""

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])


class Column(Numbers):
    """Reads values, checking each block's checksum when it is first needed."""

    def __init__(self, file: HeldFile, damage: str, start: int, count: int, dtype: str | None) -> None:
        self._file, self._damage, self._count, self.end = file, damage, count, start
        self._dtype = np.dtype(dtype) if dtype else None
        if self._dtype is not None:
            self._start = ceil_div(start, 8) * 8
            self._checksums_start = self._start + count * self._dtype.itemsize
            self.end = self._checksums_start + _CHECKSUM_BYTES * ceil_div(count, _BLOCK)
            if count < 0 or self.end > file.size:
                raise ValueError("the column does not fit the file")
            self._is_checked, self._touches = bytearray(ceil_div(count, _BLOCK)), file.touches

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> Ints:
        return self.view(start, stop).astype(np.int64)

    def view(self, start: int, stop: int) -> np.ndarray:
        """Return a read-only run of values in the stored type."""
        if self._dtype is None:
            return np.arange(start, stop)
        stop, width = min(stop, self._count), self._dtype.itemsize
        data = self._file.read(self._start + start * width, (stop - start) * width)
        if self._touches != self._file.touches:  # Its header is the same, but any block may have been written to.
            self._is_checked, self._touches = bytearray(len(self._is_checked)), self._file.touches
        for block in range(start // _BLOCK, ceil_div(stop, _BLOCK)):
            if not self._is_checked[block]:
                self._check_block(block, width)
        return np.frombuffer(data, self._dtype)

    def _check_block(self, block: int, width: int) -> None:
        first = block * _BLOCK
        data = self._file.read(self._start + first * width, min(_BLOCK, self._count - first) * width)
        checksum = self._file.read(self._checksums_start + block * _CHECKSUM_BYTES, _CHECKSUM_BYTES)
        if crc32(data) != int.from_bytes(checksum, "little"):
            raise self._file.changed() if self._file.touches else InputError(self._damage)
        self._is_checked[block] = True


class ColumnsFile(NamedTuple):
    """An opened file, whose fingerprint is the hash of its header."""

    about: dict[str, Any]
    columns: dict[str, Column]
    fingerprint: str


def open_columns(path: Path, format: Format, needed: Iterable[str]) -> ColumnsFile:
    """Open a file of this format, and check its header and that it has the `needed` columns."""
    file = HeldFile(path)
    prefix = file.read(0, _PREFIX.size)
    if not prefix.startswith(format.magic):
        raise InputError(f"{path}: is no {format.name} of this project")
    try:
        _, version, length, checksum = _PREFIX.unpack(prefix)
        if version > format.version:
            raise InputError(
                f"{path}: has {format.name} format version {version}, newer than this release's {format.version}"
            )
        header = file.read(_PREFIX.size, length)
        if crc32(header) != checksum:
            raise ValueError("bad header")
        about, columns, start = json.loads(header), {}, _PREFIX.size + length
        damage = f"{path}: is damaged (a checksum fails); {format.remedy}"
        for name, layout in about["columns"].items():
            columns[name] = Column(file, damage, start, layout["count"], layout["dtype"])
            start = columns[name].end
        if not columns.keys() >= set(needed):
            raise ValueError("a column is missing")
    except (struct.error, ValueError, KeyError, TypeError, OverflowError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: the {format.name} is truncated or damaged; {format.remedy}") from error
    # The prefix has the checksum of the header, and that has a hash of each column.
    descriptor = file.descriptor
    file.has_same_content = lambda: os.pread(descriptor, _PREFIX.size, 0) == prefix
    return ColumnsFile(about, columns, hashlib.sha256(header).hexdigest())
