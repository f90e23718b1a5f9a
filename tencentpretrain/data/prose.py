"""The parts of a text: sections under their headings, paragraphs and sentences."""

import functools
import re
from collections.abc import Iterator
from itertools import accumulate, groupby, islice, pairwise
from typing import Any, NamedTuple

from tencentpretrain.errors import import_extra

# The sentence splitter's time grows faster than the text, and a stray quotation mark can make it join all that follows.
_WINDOW = 4000
_FRONT_MATTER = re.compile(r"---\n[\w-]+:.*?\n---(?=\n|\Z)", re.DOTALL)
_BLANK_LINES = re.compile(r"\n\s*\n")
_BREAK_WITHIN_PARAGRAPH = re.compile(r"(\S)[ \t]*\n(?=[ \t]*\S)")
_SENTENCE_ENDS = '.!?"”。！？；'


class Section(NamedTuple):
    """A run of a text, from its heading to the next. The title also has the headings above its own."""

    title: str
    start: int
    body_start: int
    end: int


def split_sentences(text: str) -> Iterator[str]:
    """Yield the sentences that are not blank, in time that grows only with the length of the text."""
    segment = import_extra("sentencex", "retrieval", "splitting sentences").segment
    start = 0
    while start < len(text):
        window = text[start : start + _WINDOW]
        sentences = [sentence for sentence in segment("en", window) if sentence.strip()]  # Its rules cover Chinese too.
        if start + _WINDOW < len(text) and len(sentences) > 1:  # The last may go on in the next window.
            window = window[: window.rindex(sentences.pop())]
        start += len(window)
        yield from sentences


def markdown_sections(text: str) -> list[Section]:
    """Divide all of a text. A heading with nothing under it joins the next section."""
    line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    sections, trail = [], dict[str, str]()
    start = body_start = 0
    for opening, content in pairwise(_markdown_blocks(text)):
        if opening.type != "heading_open" or opening.level:  # One in a quotation or a list divides nothing.
            continue
        heading_start, heading_end = (line_starts[line] for line in opening.map)
        if text[body_start:heading_start].strip():
            sections.append(Section(_title(trail), start, body_start, heading_start))
            start = heading_start
        trail = {tag: heading for tag, heading in trail.items() if tag < opening.tag}
        trail[opening.tag] = " ".join(content.content.split())
        body_start = min(heading_end, len(text))
    return [*sections, Section(_title(trail), start, body_start, len(text))]


def titled_paragraphs(text: str, is_markdown: bool) -> list[tuple[str, list[str]]]:
    """Return each section's title and paragraphs. One of a single sentence joins its neighbour, to be of use."""
    sections = markdown_sections(text) if is_markdown else [Section("", 0, 0, len(text))]
    joined: list[tuple[str, list[str]]] = []
    for title, _, body_start, end in sections:
        own = _paragraphs(text[body_start:end], is_markdown)
        if joined and (_is_short(own) or _is_short(joined[-1][1])):
            joined[-1][1].extend(own)
        elif own:
            joined.append((title, own))
    return joined


def _is_short(paragraphs: list[str]) -> bool:
    return len(paragraphs) < 2 and len(list(islice(split_sentences("".join(paragraphs)), 2))) < 2


def _paragraphs(text: str, is_markdown: bool) -> list[str]:
    """Each becomes one line. The lines of Markdown's code and tables stay apart."""
    if not is_markdown:
        parts = _BLANK_LINES.split(text)
    else:
        lines = text.split("\n")
        first_lines = list(range(len(lines)))
        for block in _markdown_blocks(text):
            if block.type == "paragraph_open":
                first, stop = block.map
                first_lines[first:stop] = [first] * (stop - first)
        runs = groupby(range(len(lines)), first_lines.__getitem__)
        parts = [" ".join(lines[number] for number in run) for _, run in runs]
    return [" ".join(part.split()) for part in parts if part.strip()]


def holds_documents(text: str) -> bool:
    """Tell a pre-training corpus, with a sentence or a whole document per line, from prose.

    The paragraphs of prose are wrapped anywhere, or some of them are too short to be documents.
    """
    blocks = [block.strip() for block in _BLANK_LINES.split(text)[:-1] if block.strip()]  # The last may be cut.
    if blocks and not any("\n" in block or _is_short([block]) for block in blocks):
        return True
    line_ends = _BREAK_WITHIN_PARAGRAPH.findall(text)
    sentence_ends = sum(character in _SENTENCE_ENDS for character in line_ends)
    return 2 * sentence_ends > max(len(line_ends), len(_BLANK_LINES.findall(text)))


def _markdown_blocks(text: str) -> list[Any]:
    if front := _FRONT_MATTER.match(text):  # It would pass for an underlined heading.
        text = "\n" * front[0].count("\n") + text[front.end() :]
    return _markdown_parser().parse(text)


@functools.cache
def _markdown_parser() -> Any:
    return import_extra("markdown_it", "retrieval", "reading Markdown").MarkdownIt().enable("table").disable("inline")


def _title(trail: dict[str, str]) -> str:
    return " > ".join(filter(None, trail.values()))
