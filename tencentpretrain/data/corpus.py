"""Read a corpus, from any number of files of text or of records, as one stream of rows."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.data import CorpusConfig, ReadingConfig
from tencentpretrain.data.document_files import document_files, is_markdown, whole_text
from tencentpretrain.data.header import even_header, is_named_a_table, is_table, names_all
from tencentpretrain.data.naming import Columns, normalize_name
from tencentpretrain.data.opening import Opened, folder_files, listed, matching, mixed_splits, open_source
from tencentpretrain.data.prose import holds_documents, titled_paragraphs
from tencentpretrain.data.source import Records, RowSource, source_at
from tencentpretrain.data.table import (
    FilledColumns,
    ListCell,
    TableRow,
    is_long_object,
    json_records,
    read_table,
    record_rows,
    refuse_long_object,
)
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_list import is_json_list
from tencentpretrain.files.json_text import parse_object
from tencentpretrain.files.text import NotText, TextFile

logger = logging.getLogger(__name__)

_OPENS_A_RECORD = re.compile(r'\s*\{\s*"\w+"\s*:')
_OPENS_RECORDS = re.compile(r"\s*\[\s*\{")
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

    @property
    def bytes(self) -> int:
        """Count the text as UTF-8."""
        return sum(len(cell.encode()) for cell in self.cells.values())


class Corpus:
    """Streams the rows of the config's files, or those `in_memory` that they stand for, and keeps their account."""

    def __init__(
        self,
        config: CorpusConfig,
        reading: ReadingConfig,
        format: CorpusFormat,
        tally: Tally,
        in_memory: Mapping[str, Records] | None = None,
    ) -> None:
        self._sources = [source_at(path, in_memory or {}) for path in config.corpus_path]
        self.name = " ".join(config.corpus_path)
        self.format, self.tally, self._config, self._reading = format, tally, config, reading
        if config.file_as_document:
            self._check_whole_files()
        self._prose: set[Path] = set()
        """The files that are one document each, or one per heading."""
        self._parts = [part for one in self._sources for part in self._open(one)]
        self.size = sum(map(_size_of, self._parts))
        self.has_separators = False
        """Whether the files themselves mark documents; final once all rows are read."""
        self.held_out_from: int | None = None
        """The first of the documents that the corpus itself sets aside for validation."""
        self.is_cut = False
        """Whether --max_text_bytes has left some text unread."""
        self._first_line_is_title = config.titles and format.has_titles
        self._lists = ["text"] if format.has_documents else []
        self._texts = FilledColumns(format.required)
        self._document = self._finished_bytes = self._text_bytes = 0
        self._current: Opened | None = None

    @property
    def bytes_read(self) -> int:
        """Tell how far reading has come in the files as they are stored."""
        return self._finished_bytes + (self._current.bytes_read if isinstance(self._current, TextFile | Records) else 0)

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows():
            self._texts.note(row.cells)
            yield row
        self._texts.check(self.name)

    def _rows(self) -> Iterator[Row]:
        unseen = set(self.format.expected)
        for part in self._parts:
            self._document, self._current = self._document + 1, part
            rows = self._file_rows(part) if isinstance(part, TextFile) else self._table_rows(part)
            for row in rows if self._config.max_text_bytes is None else self._within_share(rows, part):
                self.tally.read += "title" not in row.cells
                unseen.difference_update(row.cells)
                yield row
            self._finished_bytes, self._current = self._finished_bytes + _size_of(part), None
        if unseen:
            advice = f"expected {self.format.description}, or name yours with --label_column"
            raise InputError(f"{self.name}: no record has the key {min(unseen)!r}; {advice}")

    def _within_share(self, rows: Iterator[Row], part: Opened) -> Iterator[Row]:
        """What one file takes beyond its share, or leaves of it, goes to the account of the next."""
        share = (self._finished_bytes + _size_of(part)) / self.size if self.size else 1
        allowed = share * (self._config.max_text_bytes or 0)
        if self._text_bytes >= allowed and _size_of(part):  # It need not even be read.
            self.is_cut = True
            return
        for row in rows:
            if self._text_bytes >= allowed:
                self.is_cut = True
                return
            self._text_bytes += row.bytes
            yield row

    def _check_whole_files(self) -> None:
        if self.format.columns[0] != "text" or self.format.has_media:
            raise InputError(f"--file_as_document gives single texts, but this needs {self.format.description}")
        if self._config.json_format_corpus or self._config.titles or self._columns(self.name).named:
            raise InputError("--file_as_document reads a file as it is, so there are no records, titles or columns")
        if any(isinstance(source, Records) for source in self._sources):
            raise InputError("--file_as_document needs files; a text in a list is a document already")
        self._columns(self.name).log_needless_flags()

    def _open(self, source: RowSource) -> Sequence[Opened]:
        if isinstance(source, Records):
            return [source]
        return [part for root in matching(source) for part in self._open_files(root)]

    def _open_files(self, root: Path) -> Sequence[Opened]:
        reading, is_whole = self._reading, self._config.file_as_document
        if self.format.has_titles and not (is_whole or self._config.titles or self._config.json_format_corpus):
            return self._open_documents(root)
        if not root.is_dir():
            return [reading.open(root) if is_whole else open_source(root, reading)]
        paths = folder_files(root, skips_cards=not is_whole)
        if not is_whole:
            if mixed := mixed_splits(root, paths):
                logger.warning("%s, or all are read as one corpus", mixed)
            return [open_source(path, reading) for path in paths]
        files, binary = [], []
        for path in paths:
            try:
                files.append(reading.open(path))
            except NotText:  # A repository has its pictures.
                binary.append(path)
        if binary:
            logger.warning("%s: skipped as they are not text: %s", root, listed(binary, root))
        return files

    def _open_documents(self, root: Path) -> Sequence[Opened]:
        """Open what an index would. A text that is named by itself keeps its blank lines between documents."""
        files = document_files(root, self._reading)
        for file in (one.opened for one in files if isinstance(one.opened, TextFile) and not one.has_rows):
            if is_markdown(file.path) or (root.is_dir() and not holds_documents(file.head)):
                self._prose.add(file.path)
        if texts := [path for path in self._prose if root in path.parents and not is_markdown(path)]:
            advice = "name them by a pattern, such as '*.txt', if blank lines divide documents"
            logger.info("%s: each of these is one document: %s; %s", root, listed(sorted(texts), root), advice)
        tables = [Path(str(one.opened)) for one in files if one.has_rows]
        if root.is_dir() and (mixed := mixed_splits(root, tables)):
            logger.warning("%s, or all are read as one corpus", mixed)
        return [one.opened for one in files]

    def _columns(self, source: object) -> Columns:
        return Columns(source, self.format.required, self.format.optional, self._reading, self.tally)

    def _file_rows(self, file: TextFile) -> Iterator[Row]:
        if self._config.file_as_document:
            if not _is_blank(text := file.verbatim()):
                yield from self._rows_of([TableRow(str(file), {"text": text})])
            return
        if file.path in self._prose:
            for title, parts in titled_paragraphs(whole_text(file), is_markdown(file.path)):
                yield from self._rows_of([TableRow(str(file), {"title": title, "text": "\n".join(parts)})])
            return
        if self._only_begins_as_json(file):
            logger.warning("%s: begins with JSON, but is read as plain text, since it is named .txt", file)
        elif is_json_list(file):
            yield from self._table_rows(file)
            return
        else:
            refuse_long_object(file)
        lines, columns = file.lines(self.tally.bad_row), self._columns(file)
        if not (first := next((line for line in lines if not _is_blank(line[1])), None)):
            return
        lines = chain([first], lines)
        is_json = self._holds_json(file.path, first[1], columns)
        if not is_json and self._holds_table(file, first[1], columns):
            yield from self._table_rows(file)
        elif is_json or self.format.json_only:
            filled = ((number, line.lstrip("\ufeff")) for number, line in lines if not _is_blank(line))
            records = json_records(file.path, filled, self.tally)
            yield from self._rows_of(record_rows(records, columns, self.tally, self._lists))
        else:
            columns.log_needless_flags()
            yield from self._plain_rows(file.path, lines)

    def _only_begins_as_json(self, file: TextFile) -> bool:
        """A text may open with a piece of code. A list of records is taken for one under any name."""
        if ".txt" not in file.path.suffixes or self.format.json_only or self._config.json_format_corpus:
            return False
        return is_long_object(file) or (is_json_list(file) and not _OPENS_RECORDS.match(file.head))

    def _holds_json(self, path: Path, first_line: str, columns: Columns) -> bool:
        suffixes = {suffix.lower() for suffix in path.suffixes}
        if self._config.json_format_corpus or {".jsonl", ".ndjson", ".json"} & suffixes:
            return True
        try:
            keys = list(parse_object(first_line, path))
        except InputError:  # A broken first record must not turn the file into plain text.
            return bool(_OPENS_A_RECORD.match(first_line))
        if self.format.json_only or columns.named or columns.candidates(keys):
            return True
        advice = f"expected {self.format.description}, or name your key with --text_column"
        logger.warning("%s: begins with JSON, but is read as plain text; %s", path, advice)
        return False

    def _holds_table(self, file: TextFile, first_line: str, columns: Columns) -> bool:
        if columns.named or (self.format.has_titles and is_table(file, "text")):
            return True
        if len(self.format.required) > 1:
            # Under a header that _plain_rows knows, ragged lines are passed over, as in the original.
            return not _plain_header(first_line, self.format.required) and names_all(first_line, columns)
        if is_named_a_table(file) and names_all(first_line, columns, least=1):
            return True
        names = even_header(file)
        if columns.candidates(names):
            return True
        if names and not self.format.json_only:
            found = ", ".join(name[:30] for name in names[:10])
            advice = "so its rows are read whole, as text; --text_column picks one of"
            logger.warning("%s: is a table with no column named text, %s: %s", file, advice, found)
        return False

    def _table_rows(self, table: Opened) -> Iterator[Row]:
        required, optional = self.format.required, self.format.optional
        return self._rows_of(read_table(table, required, optional, self.tally, self._reading, self._lists))

    def _rows_of(self, rows: Iterable[TableRow]) -> Iterator[Row]:
        """Each row of a table is a document."""
        for place, cells in rows:
            self._document += 1
            if _is_blank(cells.get("label", "none")):
                self.tally.bad_row(f"{place}: the label is empty")
            elif all(_is_blank(cell) for column, cell in cells.items() if column != "title"):
                self._texts.note(cells)
                self.tally.drop()
            elif self.format.has_documents:
                self._texts.note(cells)
                yield from self._document_rows(cells)
            else:
                yield Row(cells, self._document)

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
            if is_first and (names := _plain_header(line, required)):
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


def _plain_header(line: str, required: Sequence[str]) -> list[str]:
    """Return our names for the tab-separated cells, if all the required ones are among them."""
    names = [_HEADER_ALIASES.get(name, name) for name in map(normalize_name, line.rstrip("\t").split("\t"))]
    return names if set(required) <= set(names) else []


def _size_of(part: Opened) -> int:
    return part.size if isinstance(part, Records) else part.path.stat().st_size


def _is_blank(text: str) -> bool:
    return not text or text.isspace() or text == "\ufeff"
