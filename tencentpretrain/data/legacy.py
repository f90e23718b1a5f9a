"""The original's dataset.pt: one pickle per record, back to back, with no header and no index.

A record's shape is spelled with a letter per field: X is (ids, padding count), Y is a list of (position, original
id), L is a list of numbers, n is a number and p is a path. A bare path is a record of one field.
"""

import hashlib
import io
import os
import pickle
import weakref
from array import array
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from tencentpretrain.errors import InputError

Record = tuple[Any, ...]


class _PlainUnpickler(pickle.Unpickler):
    """Without globals a pickle can build only plain data, and can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dataset may hold no code")


class LegacyDataset:
    """Indexes and checks every record on opening; afterwards they are read from the file as they are drawn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.about: dict[str, Any] = {}  # The file says nothing about itself.
        self.largest_ids = [-1, -1]  # Of the first and the second X.
        self.numbers: set[int] = set()  # The values of the n field.
        self._offsets = array("Q", [0])
        size = path.stat().st_size
        with path.open("rb") as file, tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            while self._offsets[-1] < size:
                self._take_note(self._load(file, self.documents_num))
                bar.update(file.tell() - self._offsets[-1])
                self._offsets.append(file.tell())
            file.seek(0)
            self.fingerprint = hashlib.file_digest(file, "sha256").hexdigest()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def documents_num(self) -> int:
        """Documents are not recorded, so each record counts as one."""
        return len(self._offsets) - 1

    def examples_of(self, documents: range) -> range:
        return documents

    def record(self, index: int) -> Record:
        start, stop = self._offsets[index : index + 2]
        return self._load(io.BytesIO(os.pread(self._descriptor, stop - start, start)), index)

    def _load(self, file: io.BufferedIOBase, index: int) -> Record:
        try:
            record = _PlainUnpickler(file).load()
            return (record,) if isinstance(record, str) else record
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
