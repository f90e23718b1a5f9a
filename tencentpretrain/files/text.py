"""The one reader of text files: any common encoding, line ending or compression gives the same lines."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.encoding import detect_encoding

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 64_000_000
_HEAD_CHARACTERS = _SAMPLE_BYTES = 1 << 16
_LONGEST_FIRST_LINE = 1 << 22  # A file with no LF this far in ends its lines in CR.

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive, workbook or checkpoint",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"\x04\x22\x4d\x18": "an LZ4 archive",
    rb"\xd0\xcf\x11\xe0": "an Office document",
    rb"%PDF-": "a PDF",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1\x00|\xff\xff\xff\xff..\x00\x00": "an Arrow file",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x89TPDATA\n": "a preprocessed dataset",
    rb"\x89PNG|\xff\xd8\xff": "an image",
}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1a]")
_QUOTED = re.compile('"[^"]*"')
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)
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
    """A text file can be read any number of times, line by line.

    Lines end at LF or CRLF. A lone CR ends one only in a file whose lines all end so, unless `lone_cr` says otherwise.
    """

    def __init__(self, path: str | Path, encoding: str | None = None, lone_cr: str = "auto") -> None:
        self.path = check_file(path)
        self._open_file: IO[bytes] | None = None
        with self.path.open("rb") as raw:
            try:
                self.encoding = detect_encoding(self.path, _sample(self._decompress(raw)), encoding)
                raw.seek(0)
                text = self._decode(raw, newline="\n")
                head = text.readline(_LONGEST_FIRST_LINE) + text.read(_HEAD_CHARACTERS)
            except _READ_ERRORS as error:
                raise InputError(f"{self.path}: cannot be read: {error}") from error
        self.head = head[:_HEAD_CHARACTERS].removeprefix("\ufeff")
        """The start of the text, by which its format can be told."""
        if len(_CONTROL_CHARACTER.findall(self.head)) > max(8, len(self.head) // 50):
            raise InputError(f"{self.path}: is not a text file")
        self._cr_ends_lines = lone_cr == "line_end" or (lone_cr == "auto" and _ends_lines_in_cr(head))
        self._warns_of_cr = lone_cr == "auto"
        if self._warns_of_cr and self._cr_ends_lines and "\n" in head:
            logger.warning(
                "%s: has both CR and LF, and each ends a line; under --lone_cr space only LF does", self.path
            )

    def lines(self, on_bad_line: Callable[[str], None] = refuse) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. One that cannot be decoded is reported to `on_bad_line` instead.

        A CR within a line becomes a space.
        """
        for number, line in self._lines(on_bad_line, self._cr_ends_lines):
            if "\r" in line:
                line = line.replace("\r", " ")
                if self._warns_of_cr:
                    self._warns_of_cr = False
                    advice = "such a CR is read as a space, and --lone_cr line_end would end a line there"
                    logger.warning("%s:%d: has a CR within the line; %s", self.path, number, advice)
            yield number, line

    def text(self) -> str:
        """Return the whole text, with LF for every kind of line end."""
        return "\n".join(line for _, line in self._lines(refuse, cr_ends_lines=True))

    @property
    def bytes_read(self) -> int:
        """Return how far the latest pass has come in the file as it is stored."""
        if self._open_file is None:
            return 0
        return self.path.stat().st_size if self._open_file.closed else self._open_file.tell()

    def _lines(self, on_bad_line: Callable[[str], None], cr_ends_lines: bool) -> Iterator[tuple[int, str]]:
        number, newline = 0, None if cr_ends_lines else "\n"
        with self.path.open("rb") as self._open_file, self._decode(self._open_file, newline) as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 4), ""), 1):
                    line = line.rstrip("\r\n")  # Python's csv writes CR CR LF to a Windows text file.
                    if number == 1:
                        line = line.removeprefix("\ufeff")
                    if len(line) > MAX_LINE_CHARACTERS:
                        refuse(f"{self.path}:{number}: line is over the limit of {MAX_LINE_CHARACTERS:,} characters")
                    if _UNDECODABLE in line:
                        on_bad_line(f"{self.path}:{number}: not valid {self.encoding}; mend it or check --encoding")
                    else:
                        yield number, line
            except _READ_ERRORS as error:
                raise InputError(f"{self.path}:{number + 1}: cannot be read: {error}") from error

    def _decode(self, raw: IO[bytes], newline: str | None) -> IO[str]:
        return io.TextIOWrapper(self._decompress(raw), self.encoding, "tencentpretrain.mark", newline)

    def _decompress(self, raw: IO[bytes]) -> IO[bytes]:
        """Return the file's content, and refuse a known format that is not text, compressed or not."""
        content, head = raw, _first_bytes(raw)
        for magic, opener in _COMPRESSIONS.items():
            if re.match(magic, head):
                content = opener(raw)
        head = _first_bytes(content)
        for magic, kind in _NOT_TEXT.items():
            if re.match(magic, head):
                raise InputError(f"{self.path}: is {kind}, not a text file")
        if any(re.match(magic, head) for magic in _COMPRESSIONS):
            raise InputError(f"{self.path}: is compressed twice; unpack it once")
        return content


def _first_bytes(file: IO[bytes]) -> bytes:
    head = file.read(512)
    file.seek(0)
    return head


def _sample(file: IO[bytes]) -> bytes:
    """Return the first block that is more than ASCII, up to the end of a character."""
    while (block := file.read(_SAMPLE_BYTES)) and block.isascii() and b"\0" not in block:
        pass
    more = file.read(_SAMPLE_BYTES)
    if len(more) < _SAMPLE_BYTES:
        return block + more
    # In each of the encodings, a character ends after an aligned byte below "0"; in UTF-8, also before a lead byte.
    places = range(4, len(more), 4)
    ends = chain((at for at in places if more[at - 1] < 0x30), (at for at in places if more[at] >= 0xC0))
    return block + more[: next(ends, 0)]


def _ends_lines_in_cr(head: str) -> bool:
    """Tell whether the text has no LF but those in quoted cells, and one that an editor put after many lines."""
    bare = _QUOTED.sub("", head)
    lines = bare.rstrip("\r\n")
    if "\n" in lines:
        return False
    return lines.count("\r") > 1 if bare.endswith("\n") else "\r" in bare
