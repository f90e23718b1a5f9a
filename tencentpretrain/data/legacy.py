"""The original's dataset.pt: one pickle per record, back to back, with no header and no index.

A record's shape is spelled with a letter per field: X is (ids, padding count), Y is a list of (position, original
id), L is a list of numbers, n is a number and p is a path. A bare path is a record of one field.
"""

import contextlib
import hashlib
import io
import os
import pickle
import pickletools
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from tqdm import tqdm

from tencentpretrain.data.store import DatasetAbout
from tencentpretrain.errors import InputError
from tencentpretrain.files.held import HeldFile

Record = tuple[Any, ...]

_USUAL_RECORD_BYTES = 1 << 16  # A longer one is found in a slower way.
_BUFFER_BYTES = 1 << 22

# A pickle of only small numbers, lists and tuples: the usual record, which can ask for no large allocation.
_ONLY_NUMBERS = re.compile(rb"\x80[\x02-\x05](?:M..|K.|[\]()\x94aet\x85-\x87]|J....|[qh].|\x95.{8})*+\.", re.DOTALL)


class _PlainUnpickler(pickle.Unpickler):
    """Without globals a pickle can build only plain data, and can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dataset may hold no code")


class _BoundedReader(io.BufferedReader):
    """A plain reader allocates all that it is asked for, and a damaged length may ask for gigabytes."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _BUFFER_BYTES:
            size = min(size, os.fstat(self.fileno()).st_size)
        return super().read(size)


class LegacyDataset:
    """Indexes and checks every record on opening; afterwards they are read from the file as they are drawn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.about: DatasetAbout = {}  # The file says nothing about itself.
        self.largest_ids = [-1, -1]  # Of the first and the second X.
        self.numbers: set[int] = set()  # The values of the n field.
        self._offsets = array("Q", [0])
        self._file = HeldFile(path)
        try:
            self._scan()
            self.fingerprint = fingerprint = _hash_of(descriptor := self._file.descriptor)
        finally:
            self._file.check()  # If it changed, that is the cause of whatever went wrong.
        self._file.has_same_content = lambda: _hash_of(descriptor) == fingerprint

    @property
    def documents_num(self) -> int:
        """Count the records, since documents are not recorded."""
        return len(self._offsets) - 1

    def examples_of(self, documents: range) -> range:
        """Return the same range, since each record counts as a document."""
        return documents

    def record(self, index: int) -> Record:
        """Read one record from the file."""
        start, stop = self._offsets[index : index + 2]
        return self._load(self._file.read(start, stop - start), index)

    def _scan(self) -> None:
        bar = tqdm(total=self._file.size, unit="B", unit_scale=True, disable=None, leave=False)
        with _BoundedReader(io.FileIO(self._file.descriptor, closefd=False), _BUFFER_BYTES) as file, bar:
            while (start := self._offsets[-1]) < self._file.size:
                with self._naming(self.documents_num):
                    pickled = _pickle_at(file, start)
                self._take_note(self._load(pickled, self.documents_num))
                bar.update(len(pickled))
                self._offsets.append(start + len(pickled))

    def _load(self, pickled: bytes, index: int) -> Record:
        with self._naming(index):
            record = _PlainUnpickler(io.BytesIO(pickled)).load()
        return (record,) if isinstance(record, str) else record

    @contextlib.contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Damaged pickles raise almost anything.
            raise InputError(f"{self.path}: record {index + 1} is damaged or is no dataset record: {error}") from error

    def _take_note(self, record: Any) -> None:
        shape = "".join(map(_shape_of, record)) if isinstance(record, tuple | list) else "?"
        if self.documents_num == 0:
            self.shape = shape
        if shape != self.shape or "?" in shape or not (shape.startswith("X") or shape in ("p", "np")):
            raise InputError(f"{self.path}: record {self.documents_num + 1} is not a record of a dataset")
        side = -1
        for letter, field in zip(shape, record, strict=True):
            side = min(1, side + (letter == "X"))
            if letter == "n":
                self.numbers.add(field)
            elif letter in "XY":
                ids = field[0] if letter == "X" else [original for _, original in field]
                self.largest_ids[side] = max(self.largest_ids[side], max(ids, default=0))


def _pickle_at(file: IO[bytes], start: int) -> bytes:
    """Find its end without unpickling, because the unpickler allocates whatever a damaged memo index asks for."""
    file.seek(start)
    if found := _ONLY_NUMBERS.match(file.read(_USUAL_RECORD_BYTES)):
        return found[0]
    file.seek(start)
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name.endswith("PUT") and cast(int, argument) > file.tell() - start:
            raise ValueError("its memo index is impossible")
    size = file.tell() - start
    file.seek(start)
    return file.read(size)


def _hash_of(descriptor: int) -> str:
    """Forked workers share the file's position, so this leaves it alone."""
    digest, start = hashlib.sha256(), 0
    while data := os.pread(descriptor, _BUFFER_BYTES, start):
        digest.update(data)
        start += len(data)
    return digest.hexdigest()


def _shape_of(field: Any) -> str:
    if type(field) is int:
        return "n"
    if isinstance(field, str):
        return "p"
    if not isinstance(field, tuple | list):
        return "?"
    if field and _are_counts(field):
        return "L"
    if len(field) == 2 and isinstance(field[0], list) and _are_counts(field[0]) and type(field[1]) is int:
        return "X"
    is_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 and _are_counts(pair) for pair in field)
    return "Y" if is_pairs else "?"


def _are_counts(values: Any) -> bool:
    try:
        array("I", values)
    except (TypeError, OverflowError):
        return False
    return True
