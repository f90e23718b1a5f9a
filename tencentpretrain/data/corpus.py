"""Read a corpus, from any number of plain or JSON Lines files, as one stream of rows."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.data import CorpusConfig, ReadingConfig
from tencentpretrain.data.source import PlacedRecords, Records, RowSource
from tencentpretrain.data.table import (
    FilledColumns,
    ListCell,
    header_of,
    is_table,
    json_records,
    normalize_name,
    read_table,
    record_rows,
    refuse_json_document,
)
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_OPENS_A_RECORD = re.compile(r'\s*\{\s*"\w+"\s*:')
_LINE_END = re.compile("\r\n?|\n")
_HEADER_ALIASES = {"text": "text_a", "sentence": "text_a", "src": "source", "tgt": "target"}


@dataclass(frozen=True)
class CorpusFormat:
    """Says what an objective expects of the rows of its corpus."""

    description: str
    columns: tuple[str, ...] = ("text",)
    """Tab-separated in this order, or the keys of JSON Lines."""
    optional: tuple[str, ...] = ()
    has_documents: bool = False
    """Whether examples span the lines of a document. A JSON record's text is then cut into lines."""
    json_only: bool = False
    expected: tuple[str, ...] = ()
    """Optional keys that at least one record must have."""
    has_titles: bool = False
    """Whether a document may begin with a row `title`, and be a row of a table with the columns text and title."""
    has_media: bool = False
    """Whether it is a table with a `path` column, or a folder of images."""

    @property
    def required(self) -> list[str]:
        """List the columns that every row must have."""
        return [name for name in self.columns if name not in self.optional]


LINES = CorpusFormat("one text per line, or JSON Lines with a text key")
DOCUMENTS = CorpusFormat("one sentence per line, with a blank line between documents", has_documents=True)
PAIRS = CorpusFormat("source TAB target, or JSON Lines with source and target keys", ("source", "target"))


class Row(NamedTuple):
    """A line of a corpus, by column."""

    cells: dict[str, str]
    document: int  # Rises at each blank line, JSON record and file.
    place: str = ""  # Of a row that may turn out to be bad.


class Corpus:
    """Streams the rows of `source`, or else of the config's files, and keeps their account in the tally."""

    def __init__(
        self,
        config: CorpusConfig,
        reading: ReadingConfig,
        format: CorpusFormat,
        tally: Tally,
        source: RowSource | None = None,
    ) -> None:
        self._sources: Sequence[RowSource] = config.corpus_path if source is None else [source]
        self.name = " ".join(map(str, self._sources))
        self._parts = [part for one in self._sources for part in self._open(one, reading)]
        self.files = [part for part in self._parts if isinstance(part, TextFile)]
        self.size = sum(file.path.stat().st_size for file in self.files)
        self.format, self.tally = format, tally
        self.has_separators = False
        """Whether the files themselves mark documents; final once all rows are read."""
        self.held_out_from: int | None = None
        """The first of the documents that the corpus itself sets aside for validation."""
        self._is_json = config.json_format_corpus or format.json_only
        self._first_line_is_title, self._reading = config.titles and format.has_titles, reading
        self._document = self._finished_bytes = 0
        self._current: TextFile | None = None

    @property
    def bytes_read(self) -> int:
        """Tell how far reading has come in the files as they are stored."""
        return self._finished_bytes + (self._current.bytes_read if self._current else 0)

    def __iter__(self) -> Iterator[Row]:
        texts = FilledColumns(self.format.required)
        for row in self._rows():
            texts.note(row.cells)
            yield row
        texts.check(self.name)

    def _rows(self) -> Iterator[Row]:
        unseen = set(self.format.expected)
        for part in self._parts:
            self._document += 1
            for row in self._record_rows(iter(part)) if isinstance(part, Records) else self._file_rows(part):
                self.tally.read += "title" not in row.cells
                unseen.difference_update(row.cells)
                yield row
        if unseen:
            raise InputError(f"{self.name}: no record has the key {min(unseen)!r}; expected {self.format.description}")

    def _open(self, source: RowSource, reading: ReadingConfig) -> Sequence[TextFile | Records]:
        if isinstance(source, Records):
            return [source]
        root = Path(source)
        if not root.is_dir():
            return [reading.open(root)]
        visible = (path for path in root.rglob("*") if not any(part[0] == "." for part in path.relative_to(root).parts))
        files = [path for path in visible if not path.is_dir()]
        if not files:
            raise InputError(f"{root}: the folder holds no files")
        # part-2 comes before part-10.
        files.sort(key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))
        return [reading.open(path) for path in files]

    def _file_rows(self, file: TextFile) -> Iterator[Row]:
        self._current = file
        refuse_json_document(file)
        lines = file.lines(self.tally.bad_row)
        if first := next((line for line in lines if not _is_blank(line[1])), None):
            lines = chain([first], lines)
            if self._holds_json(file.path, first[1]):
                filled = ((number, line.lstrip("\ufeff")) for number, line in lines if not _is_blank(line))
                yield from self._record_rows(json_records(file.path, filled, self.tally))
            elif self._holds_table(file):
                yield from self._table_rows(file)
            else:
                yield from self._plain_rows(file.path, lines)
        self._finished_bytes, self._current = self.bytes_read, None

    def _holds_json(self, path: Path, first_line: str) -> bool:
        if self._is_json or {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes}:
            return True
        try:
            keys = set(map(normalize_name, parse_object(first_line, path)))
        except InputError:  # A broken first record must not turn the file into plain text.
            return bool(_OPENS_A_RECORD.match(first_line))
        if keys.isdisjoint([*self.format.columns, *self.format.optional]):
            expected = self.format.description
            logger.warning("%s: begins with JSON, but is read as plain text; expected %s", path, expected)
            return False
        return True

    def _holds_table(self, file: TextFile) -> bool:
        if self.format.columns != ("text",):  # Several columns are read as such anyway.
            return False
        if self.format.has_titles and is_table(file, "text"):
            return True
        names = header_of(file)
        if names and "text" not in names:
            logger.warning("%s: is a table with no column named text, so its rows are read whole, as text", file.path)
        return "text" in names

    def _record_rows(self, records: PlacedRecords) -> Iterator[Row]:
        lists = ["text"] if self.format.has_documents else []
        for place, cells in record_rows(records, self.format.required, self.format.optional, self.tally, lists):
            self._document += 1
            if _is_blank(cells.get("label", "none")):
                self.tally.bad_row(f"{place}: the label is empty")
            elif all(map(_is_blank, cells.values())):
                self.tally.drop()
            elif self.format.has_documents:
                yield from self._document_rows(cells)
            else:
                yield Row(cells, self._document)

    def _table_rows(self, file: TextFile) -> Iterator[Row]:
        optional, texts = ["id", "title"] if self.format.has_titles else [], FilledColumns(["text"])
        for _, cells in read_table(file, ["text"], optional, self.tally, self._reading):
            self._document += 1
            texts.note(cells)
            if _is_blank(cells["text"]):
                self.tally.drop()
            elif self.format.has_documents:
                yield from self._document_rows(cells)
            else:
                yield Row(cells, self._document)
        texts.check(file.path)

    def _document_rows(self, cells: dict[str, str]) -> Iterator[Row]:
        if not _is_blank(cells.get("title", "")):
            yield Row({"title": cells["title"]}, self._document)
        # A list is cut into sentences already, and a builder that would cut them is told so.
        whole = cells["text"]
        column = "sentence" if isinstance(whole, ListCell) and self.format.has_titles else "text"
        texts = whole.items if isinstance(whole, ListCell) else _LINE_END.split(whole)
        yield from (Row({column: text}, self._document) for text in texts if not _is_blank(text))

    def _plain_rows(self, path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
        columns: Sequence[str] = ("text",) if self.format.has_documents else self.format.columns
        required, after_blank, is_first = self.format.required, False, True
        for number, line in lines:
            if _is_blank(line):
                after_blank = True
                continue
            if after_blank:
                self._document += 1
                self.has_separators = True
            is_title = self._first_line_is_title and (is_first or after_blank)
            after_blank = False
            line = line.lstrip("\ufeff")  # Joined files keep their byte-order marks.
            if len(columns) == 1:
                yield Row({"title" if is_title else columns[0]: line}, self._document)
                is_first = False
                continue
            cells = line.rstrip("\t").split("\t")
            names = [_HEADER_ALIASES.get(name, name) for name in map(normalize_name, cells if is_first else ())]
            if is_first and set(required) <= set(names):
                columns = names  # The original allows no header, but one must not be taken for data.
            elif len(cells) <= len(columns) and all(name in columns[: len(cells)] for name in required):
                named = dict(zip(columns, cells, strict=False))
                if _is_blank(named.get("label", "none")):
                    self.tally.bad_row(f"{path}:{number}: the label is empty")
                else:
                    yield Row(named, self._document)
            else:
                # The original passes over such lines, and users' corpora count on it.
                self.tally.skip(f"{path}:{number}: {len(cells)} columns, but expected {self.format.description}")
            is_first = False


def _is_blank(text: str) -> bool:
    return not text or text.isspace() or text == "\ufeff"
