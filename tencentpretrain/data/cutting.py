"""Cut a document into passages that a model can read whole."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tencentpretrain.data.collection import Document
from tencentpretrain.data.prose import Section, markdown_sections
from tencentpretrain.errors import import_extra
from tencentpretrain.tokenizers import Tokenizer

_SAMPLE = 20_000  # Characters that show how many tokens a longer text has.
_FILL = 0.95  # Tokens are spread unevenly, and a piece with too many must be cut again.
_SENTENCE_START = re.compile(r"[.!?]\S?\s+|[。！？]\s*|\n\s*\n\s*")
_WORD_START = re.compile(r"\s+")

Span = tuple[int, int]


class Passage(NamedTuple):
    """A passage is the unit that a search returns. Its text is the document's from `start` up to `end`."""

    id: str
    title: str
    text: str
    start: int
    end: int


class Cutter:
    """Makes passages that fit `seq_length` with their `prefix` and title. They share about `overlap` of their text."""

    def __init__(self, tokenizer: Tokenizer, seq_length: int, prefix: str, overlap: float) -> None:
        self._tokenizer, self._prefix, self._overlap = tokenizer, prefix, overlap
        self._room = seq_length - len(tokenizer.opening) - 1

    def passages(self, document: Document) -> Iterator[Passage]:
        """Yield passages that together hold all of the text. None goes on past a heading."""
        text = document.text
        sections = markdown_sections(text) if document.is_markdown else [Section(document.title, 0, 0, len(text))]
        for title, start, _, end in sections:
            start, end = trimmed(text, start, end)
            if self._fits(text[start:end], self._room_after(title)):
                spans = [(start, end)]
            else:
                while title and self._room_after(title) < self._room / 2:
                    title = title[: int(0.9 * len(title))]
                spans = list(self._cut(text, start, end, max(1, self._room_after(title))))
            yield from (Passage(document.id, title, text[slice(*span)], *span) for span in spans)

    def _room_after(self, title: str) -> int:
        head = self._prefix + title
        return self._room - (len(self._tokenizer.encode(head)) + 1 if head else 0)

    def _fits(self, text: str, room: int) -> bool:
        return len(text) <= 1 or (len(text) <= _SAMPLE + 8 * room and len(self._tokenizer.encode(text)) <= room)

    def _cut(self, text: str, start: int, end: int, room: int) -> Iterator[Span]:
        """The library counts characters, since asking our tokenizer for every trial would take far longer."""
        sample = text[start : min(end, start + _SAMPLE + 8 * room)]
        size = len(sample) * _FILL * min(1, room / max(1, len(self._tokenizer.encode(sample))))
        shared = int(size * self._overlap)
        library = import_extra("semantic_text_splitter", "retrieval", "cutting long documents")
        spans: list[Span] = []
        for offset, piece in library.TextSplitter(max(1, int(size) - shared)).chunk_indices(text[start:end]):
            first = _overlapping_start(text, start, start + offset, shared)
            while spans and spans[-1][0] >= first:  # Such as a heading alone, which the overlap holds.
                spans.pop()
            spans.append(trimmed(text, first, start + offset + len(piece)))
        for span in spans:
            if self._fits(text[slice(*span)], room):
                yield span
            else:
                yield from self._cut(text, *span, room)


def whole_passage(document: Document) -> Passage:
    """Make one passage of a document, however long."""
    start, end = trimmed(document.text, 0, len(document.text))
    return Passage(document.id, document.title, document.text[start:end], start, end)


def _overlapping_start(text: str, floor: int, start: int, shared: int) -> int:
    """The library's own overlap is in whole paragraphs, and so is mostly nothing."""
    earliest = start - shared
    if earliest <= floor:
        return floor
    boundary = _SENTENCE_START.search(text, earliest, start - shared // 2) or _WORD_START.search(text, earliest, start)
    return boundary.end() if boundary else earliest


def trimmed(text: str, start: int, end: int) -> Span:
    """Return the span without the white space at its ends."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())
