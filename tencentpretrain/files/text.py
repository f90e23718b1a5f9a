"""The one reader of text files: any common encoding, line ending or compression gives the same lines."""

import codecs
import contextlib
import io
import logging
import re
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from tencentpretrain.errors import InputError
from tencentpretrain.files import compression, ledger
from tencentpretrain.files.encoding import detect_encoding

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 64_000_000
BLOCK_CHARACTERS = _HEAD_CHARACTERS = _SAMPLE_BYTES = 1 << 16
_LONGEST_FIRST_LINE = 1 << 22  # A file with no LF this far in ends its lines in CR.

_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive, workbook or checkpoint",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive",
    rb"Rar!\x1a\x07": "a RAR archive",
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
_READ_ERRORS = (*compression.ERRORS, UnicodeError)
# No decoder yields a lone surrogate, so one can mark the undecodable bytes until the line number is known.
_UNDECODABLE = "\udfff"
codecs.register_error("tencentpretrain.mark", lambda error: (_UNDECODABLE, error.end))


class NotText(InputError):
    """The file is in a binary format."""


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
        start = head[:_HEAD_CHARACTERS]
        if len(_CONTROL_CHARACTER.findall(start)) > max(8, len(start) // 50):
            raise NotText(f"{self.path}: is not a text file")
        self._cr_ends_lines = lone_cr == "line_end" or (lone_cr == "auto" and _ends_lines_in_cr(head))
        self._warns_of_cr = lone_cr == "auto"
        if self._warns_of_cr and self._cr_ends_lines and "\n" in head:
            logger.warning(
                "%s: has both CR and LF, and each ends a line; under --lone_cr space only LF does", self.path
            )

    def __str__(self) -> str:
        return str(self.path)

    @property
    def head(self) -> str:
        """Read the start of the text, by which its format can be told. It is not kept, since files may be many."""
        with self.path.open("rb") as raw, self._decode(raw, newline="\n") as text:
            return text.read(_HEAD_CHARACTERS).removeprefix("\ufeff")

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

    def blocks(self) -> Generator[str, None, None]:
        """Yield the text in pieces, with its line ends as they are."""
        number = 1
        with self.path.open("rb") as self._open_file, self._decode(self._open_file, newline="") as text:
            try:
                for at, block in enumerate(iter(lambda: text.read(BLOCK_CHARACTERS), "")):
                    sound, mark, _ = block.partition(_UNDECODABLE)
                    number += sound.count("\n")
                    if mark:
                        refuse(f"{self.path}:{number}: not valid {self.encoding}; mend it or check --encoding")
                    yield block if at else block.removeprefix("\ufeff")
            except _READ_ERRORS as error:
                raise InputError(f"{self.path}:{number}: cannot be read: {error}") from error

    def verbatim(self) -> str:
        """Return the whole text with its line ends as they are. It may be as long as a line."""
        blocks, length = [], 0
        with contextlib.closing(self.blocks()) as pieces:
            for block in pieces:
                blocks.append(block)
                if (length := length + len(block)) > MAX_LINE_CHARACTERS:
                    refuse(f"{self.path}: is over the limit of {MAX_LINE_CHARACTERS:,} characters for one document")
        return "".join(blocks)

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
        content = compression.unpacked(raw)
        head = compression.first_bytes(content)
        for magic, kind in _NOT_TEXT.items():
            if re.match(magic, head):
                raise NotText(f"{self.path}: is {kind}, not a text file")
        if compression.is_compressed(head):
            raise InputError(f"{self.path}: is compressed twice; unpack it once")
        return content


def _sample(file: IO[bytes]) -> bytes:
    """Return the first block that is more than ASCII, up to the end of a character."""
    unbroken = 0
    while (block := file.read(_SAMPLE_BYTES)) and block.isascii() and b"\0" not in block:
        unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
        if unbroken > MAX_LINE_CHARACTERS:  # A small compressed file may go on like this for terabytes.
            return block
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
