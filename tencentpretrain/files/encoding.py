"""Decide how a text file is encoded. A wrong guess would poison a whole run, so doubt is an error."""

import codecs
import logging
from pathlib import Path
from typing import IO

from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 16
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark is a prefix of this one.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CHINESE = {"gb18030": "gb18030", "gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950", "cp950": "cp950"}
_WESTERN_SIGNS = frozenset("\xa0‘’‚“”„–—…•€£¥¢§©®™°±×÷·«»¿¡ºª´µ½¼¾²")
_WESTERN_ALPHABETS = (
    "àâæçéèêëîïôœùûüÿ",  # French
    "äöüßé",  # German
    "áéíñóúü",  # Spanish
    "áàâãçéêíóôõúü",  # Portuguese
    "àèéìòóù",  # Italian
    "åäæéöø",  # Nordic
)


def detect_encoding(path: Path, file: IO[bytes], declared: str | None) -> str:
    """Unicode files identify themselves; `declared` (--encoding) or detection serves the others."""
    head = file.read(SAMPLE_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if declared and _codec_name(declared).startswith(("utf-16", "utf-32")) and b"\0" in head:
        return declared
    if b"\0" in head and (wide := _unmarked_utf16(head)):
        logger.info("%s: reading as %s", path, wide)
        return wide
    if head.count(0) > max(8, len(head) // 100):
        raise InputError(f"{path}: is not a text file")
    lines = _non_ascii_lines(head, file)
    if _mostly_utf8(lines):
        return "utf-8"
    encoding = declared or _guess(path, b"\n".join(lines))
    logger.info("%s: not UTF-8; reading as %s", path, encoding)
    return encoding


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # Unlike a lookup, this refuses codecs that are not for text.
    except LookupError:
        raise InputError(f"--encoding {encoding}: no such encoding") from None
    return codecs.lookup(encoding).name


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16 the zero bytes of ASCII characters and line ends all fall on one side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    text = head.decode(encoding, "replace")[:-1]
    line_ends = sum(map(head.count, b"\r\n"))
    is_wide = max(even, odd) > len(head) // 4 or sum(map(text.count, "\r\n")) * 8 > line_ends > 2
    return encoding if is_wide and "\ufffd" not in text and "\0" not in text else None


def _non_ascii_lines(block: bytes, file: IO[bytes]) -> list[bytes]:
    """The first lines that say anything about the encoding, however deep in the file they are."""
    lines: list[bytes] = []
    size = 0
    while block and size < SAMPLE_BYTES:
        block += file.readline(SAMPLE_BYTES)
        if not block.isascii():
            found = [line for line in block.splitlines() if not line.isascii()]
            lines += found
            size += sum(map(len, found))
        block = file.read(SAMPLE_BYTES)
    return lines


def _mostly_utf8(lines: list[bytes]) -> bool:
    """UTF-8 with a few damaged bytes is still UTF-8: the reader then names the damaged line."""
    text = b"\n".join(lines).decode("utf-8", "surrogateescape")
    damaged = sum("\udc80" <= character <= "\udcff" for character in text)
    intact = sum(not character.isascii() for character in text) - damaged
    return intact >= 2 * damaged


def _guess(path: Path, sample: bytes) -> str:
    if _is_western(sample):
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample).best()
    if best is not None:
        for name in best.could_be_from_charset:
            if name in _CHINESE:
                return _CHINESE[name]
    hint = f" (perhaps {best.encoding})" if best else ""
    raise InputError(f"{path}: is not UTF-8 and its encoding is unclear{hint}; name it with --encoding")


def _is_western(sample: bytes) -> bool:
    """Windows-1252 decodes almost anything, so ask that the result read as a Western language."""
    try:
        text = sample.decode("cp1252")
    except UnicodeDecodeError:
        return False
    special = [character.lower() for character in text if not character.isascii()]
    letters = [character for character in special if character not in _WESTERN_SIGNS]
    if len(letters) > 0.25 * sum(map(str.isalpha, text)):
        return False
    # English borrows from every alphabet, but seldom; any other language keeps to its own.
    foreign = min(sum(letter not in alphabet for letter in letters) for alphabet in _WESTERN_ALPHABETS)
    known = set("".join(_WESTERN_ALPHABETS))
    unknown = sum(letter not in known for letter in letters)
    return foreign <= max(2, 0.005 * len(text)) and unknown <= 0.05 * len(special)
