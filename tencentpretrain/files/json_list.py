"""Stream the items of a JSON list, which may be larger than memory."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import parse_json
from tencentpretrain.files.text import BLOCK_CHARACTERS, MAX_LINE_CHARACTERS, TextFile

_OPENS_A_LIST = re.compile(r'\s*\[\s*(\{\s*"|\[\s*"|"([^"\\\n]|\\.)*("\s*(,\s*"|\]\s*$)|\\?\Z)|\]\s*$)')
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_WORD = 16  # Nearer than this to the end of what has been read, a number or an escape may be cut.


def is_json_list(file: TextFile) -> bool:
    """Tell whether the file begins as a list of objects, texts or lists does."""
    return bool(_OPENS_A_LIST.match(file.head))


def list_items(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield the text of each item, after the number of the line on which it starts."""
    scanner = _Scanner(file)
    mark = scanner.take("[")
    if scanner.peek() == "]":
        mark = scanner.take("]")
    while mark != "]":
        scanner.peek()
        yield scanner.line, scanner.value()
        mark = scanner.take(",]")
    if scanner.peek():
        raise InputError(f"{file.path}:{scanner.line}: not valid JSON: more follows the end of the list")


class _Scanner:
    def __init__(self, file: TextFile) -> None:
        self._path, self._blocks = file.path, file.blocks()
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Pass over white space, and return the next character, or nothing at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            found = repr(mark) if mark else "the end of the file"
            raise InputError(f"{self._path}:{self.line}: not valid JSON: expected {' or '.join(marks)}, found {found}")
        self._advance(self._at + 1)
        return mark

    def value(self) -> str:
        while True:
            try:
                stop, is_valid = _DECODER.raw_decode(self._text, self._at)[1], True
            except json.JSONDecodeError as error:
                stop, is_valid = len(self._text) if error.msg.startswith("Unterminated") else error.pos, False
            except (ValueError, RecursionError):
                stop, is_valid = self._at, False
            if stop < len(self._text) - _LONGEST_WORD or not self._read_more():
                break
        if not is_valid:
            parse_json(self._text[self._at :], self._path, self.line)  # It raises, with the line and the cause.
        return self._advance(stop)

    def _advance(self, stop: int) -> str:
        passed, self._at = self._text[self._at : stop], stop
        self.line += passed.count("\n")
        return passed

    def _read_more(self) -> bool:
        """Double what is left to scan, so that a long item takes linear time."""
        left = len(self._text) - self._at
        if left > MAX_LINE_CHARACTERS:
            raise InputError(f"{self._path}:{self.line}: item is over the limit of {MAX_LINE_CHARACTERS:,} characters")
        if more := "".join(islice(self._blocks, 1 + left // BLOCK_CHARACTERS)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
