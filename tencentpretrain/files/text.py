"""The one reader of text files: any common encoding, line ending or compression gives the same lines."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.encoding import detect_encoding

MAX_LINE_CHARACTERS = 64_000_000

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, workbook or checkpoint",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"%PDF-": "a PDF",
    b"PAR1\x15": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
# No decoder yields a lone surrogate, so one can mark the undecodable bytes until the line number is known.
_UNDECODABLE = "\udfff"
codecs.register_error("tencentpretrain.mark", lambda error: (_UNDECODABLE, error.end))


def refuse(message: str) -> None:
    """Stop at a bad line by raising its message as an InputError."""
    raise InputError(message)


def check_file(path: str | Path, is_one_of_many: bool = False) -> Path:
    """Return `path` if it is a regular file that the command may read, and say what it is otherwise."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a file")
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if not path.is_file():
        raise InputError(f"{path}: is a pipe or device, which cannot be read twice; save it to a file")
    ledger.note(path, "input", remember=not is_one_of_many)
    return path


class TextFile:
    """A text file can be read any number of times, line by line. Lines end at CR and LF only."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.path = check_file(path)
        self._open_file: IO[bytes] | None = None
        with self.path.open("rb") as raw:
            try:
                self.encoding = detect_encoding(self.path, self._decompress(raw), encoding)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise InputError(f"{self.path}: cannot be read: {error}") from error

    def lines(self, on_bad_line: Callable[[str], None] = refuse) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. One that cannot be decoded is reported to `on_bad_line` instead."""
        number = 0
        with (
            self.path.open("rb") as self._open_file,
            io.TextIOWrapper(self._decompress(self._open_file), self.encoding, "tencentpretrain.mark") as text,
        ):
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 2), ""), 1):
                    line = line.removesuffix("\n")
                    if len(line) > MAX_LINE_CHARACTERS:
                        refuse(f"{self.path}:{number}: line is over the limit of {MAX_LINE_CHARACTERS:,} characters")
                    if _UNDECODABLE in line:
                        on_bad_line(f"{self.path}:{number}: not valid {self.encoding}; mend it or check --encoding")
                    else:
                        yield number, line
            except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
                raise InputError(f"{self.path}:{number + 1}: cannot be read: {error}") from error

    def text(self) -> str:
        """Return the whole text, with its lines joined by LF."""
        return "\n".join(line for _, line in self.lines())

    @property
    def bytes_read(self) -> int:
        """Return how far the latest pass has come in the file as it is stored."""
        if self._open_file is None:
            return 0
        return self.path.stat().st_size if self._open_file.closed else self._open_file.tell()

    def _decompress(self, raw: IO[bytes]) -> IO[bytes]:
        head = raw.read(16)
        raw.seek(0)
        for magic, kind in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InputError(f"{self.path}: is {kind}, not a text file")
        for magic, opener in _COMPRESSIONS.items():
            if re.match(magic, head):
                return opener(raw)
        return raw
