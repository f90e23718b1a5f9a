"""A binary file that a run keeps open and reads piece by piece, for hours."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path

from tencentpretrain.errors import InputError


class HeldFile:
    """Reads the file as it was when opened, or says that it has changed. Renaming or deleting it does no harm.

    It is not mapped, since a mapped file that is truncated ends the process with a bus error.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.has_same_content: Callable[[], bool] = lambda: False
        """A format that can tell sets this, so that a file that was only touched ends no run."""
        self.touches = 0
        """How often the file has been found with a new time and, as far as that could tell, the same content."""

    def read(self, start: int, size: int) -> bytes:
        """Return `size` bytes from `start`, or fewer where the file ends."""
        size = max(0, min(size, self.size - start))
        data = os.pread(self.descriptor, size, start) if size else b""
        while len(data) < size:  # One call reads at most 2 GiB.
            if not (rest := os.pread(self.descriptor, size - len(data), start + len(data))):
                raise self.changed()
            data += rest
        self.check()  # A write moves the time before it moves any bytes, so checking afterwards misses none.
        return data

    def check(self) -> None:
        """Raise if the file has been written to since it was opened."""
        status = os.fstat(self.descriptor)
        if status.st_size != self.size:
            raise self.changed()
        if status.st_mtime_ns != self._modified:
            if not self.has_same_content():
                raise self.changed()
            self._modified = status.st_mtime_ns
            self.touches += 1

    def changed(self) -> InputError:
        """Return the error that says that the file has changed."""
        return InputError(f"{self.path}: changed while this command was reading it; restore it, or start again")

    def __reduce__(self) -> str:
        raise TypeError("an open file cannot be sent to another process")
