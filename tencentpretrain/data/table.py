"""The one table reader: TSV as the original has it, what spreadsheets save instead, and JSON Lines."""

import csv
import functools
import io
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.dialect import Record, is_quoted, split_records
from tencentpretrain.data.source import PlacedRecords, Records, RowSource
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.cells import unmarked
from tencentpretrain.files.json_text import as_cell, parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_DETECTED = ReadingConfig()
_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_COLUMN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")
_JSON_DOCUMENTS = {
    "a JSON list": re.compile(r'\s*\[\s*(\{\s*"|\[\s*"|"([^"\\\n]|\\.)*"\s*(,\s*"|\]\s*$))'),
    "a JSON object over several lines": re.compile(r'\s*\{ *[\r\n]\s*"[^"\n]*"\s*:'),
}
_OTHER_NAMES = {"wav_path": "path", "query": "question", "answer": "answers"}


class TableRow(NamedTuple):
    """A row's cells by column, with the place that an error about it names."""

    place: str  # file:line
    cells: dict[str, Any]  # Text, unless a task reads its rows from nested JSON.


class ListCell(str):
    """A JSON list. As text it is its items with spaces between."""

    items: list[str]

    @classmethod
    def of(cls, items: list[str]) -> "ListCell":
        """Make a cell that keeps its items."""
        cell = cls(" ".join(items))
        cell.items = items
        return cell


class FilledColumns:
    """Watches text columns, to refuse one that is empty in every row."""

    def __init__(self, names: Iterable[str]) -> None:
        self._unfilled, self._seen = set(names), set[str]()

    def note(self, cells: Mapping[str, Any]) -> None:
        """Take note of one row."""
        for name in self._unfilled & cells.keys():
            self._seen.add(name)
            if not isinstance(cells[name], str) or cells[name].strip():
                self._unfilled.remove(name)

    def check(self, source: object) -> None:
        """Raise an InputError if a column was there, but never held anything."""
        if empty := self._unfilled & self._seen:
            raise InputError(f"{source}: the column {min(empty)} is empty in every row")


def read_table(
    source: RowSource | TextFile,
    required: Sequence[str],
    optional: Sequence[str],
    tally: Tally,
    reading: ReadingConfig = _DETECTED,
    lists: Collection[str] = (),
    headless: bool = False,
    implied: Sequence[str] = (),
    leading: Sequence[str] = (),
) -> Iterator[TableRow]:
    """Stream the data rows. The caller counts those that it gets; `tally` hears of the unreadable ones.

    In JSON Lines the keys in `lists` may hold lists. A `headless` table may leave out its header; its columns are
    then the required ones, and perhaps the `implied` ones. A lone required column may also follow the `leading` ones.
    """
    if isinstance(source, Records):
        return record_rows(iter(source), required, optional, tally, lists)
    file = source if isinstance(source, TextFile) else reading.open(source)
    wanted = [*required, *optional]
    refuse_json_document(file)
    if not (head := first_lines(file)):
        raise InputError(f"{file.path}: is empty; expected a header row with the columns {', '.join(required)}")
    if head[0][1].lstrip().startswith("{"):
        lines = (line for line in file.lines(tally.bad_row) if line[1].strip())
        return record_rows(json_records(file.path, lines, tally), required, optional, tally, lists)
    # Below the first line, a lone word is more likely a row than a header.
    if headless and not any(has_header(line, required[0], least=2 if at else 1) for at, (_, line) in enumerate(head)):
        is_led = len(required) == 1 and all(line.rstrip("\t").count("\t") == len(leading) for _, line in head)
        names = [*leading, *required] if is_led else [*required]
        header = _implied_header(head, names, [*names, *implied])
        logger.info(
            "%s: has no header, so its columns are taken as: %s", file.path, ", ".join(filter(None, header.names))
        )
        return _delimited_rows(file, header, wanted, tally, reading)
    return _delimited_rows(file, _find_header(str(file.path), head, required), wanted, tally, reading)


def is_table(file: TextFile, column: str) -> bool:
    """Tell whether a header with this column is near the top. Prose may list the word too, among longer phrases."""
    readings = (one.names for number, line in first_lines(file) for one in _readings(number, line))
    return any(column in names and len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)) for names in readings)


def header_of(file: TextFile) -> list[str]:
    """Return the names in the first row if the file's name or its even rows show it to be a table, or else nothing."""
    is_named_so = bool({".csv", ".tsv"} & {suffix.lower() for suffix in file.path.suffixes})
    names: list[str] = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(file.head, newline=None), delimiter=delimiter)
        if not (rows := list(islice(filter(None, reader), _LINES_ABOVE_HEADER))):
            break
        own = [normalize_name(cell[:100]) for cell in rows[0]]
        # The last row may be cut where the head ends.
        is_even = len(own) > 1 and all(len(row) == len(own) for row in rows[:-1])
        has_names = len(rows) > 2 and all(map(_COLUMN_NAME.fullmatch, own))
        if is_even and (is_named_so or has_names):
            return own
        if is_named_so and "text" in own:
            names = own
    return names


def refuse_json_document(file: TextFile) -> None:
    """Refuse JSON that is not a record per line, which would otherwise pass for text or for broken lines."""
    for kind, opening in _JSON_DOCUMENTS.items():
        if opening.match(file.head):
            raise InputError(f"{file.path}: is {kind}, but JSON Lines is needed, with one object on each line")


def first_lines(file: TextFile) -> list[tuple[int, str]]:
    """Return the numbered lines among which a header may stand, without the blank ones."""
    return list(islice((line for line in file.lines(lambda _: None) if line[1].strip()), _LINES_ABOVE_HEADER))


def has_header(line: str, *names: str, least: int = 2) -> bool:
    """Tell whether the line names these columns, among at least `least`."""
    return any({*names} <= {*header.names} and len(header.names) >= least for header in _readings(0, line))


@functools.lru_cache  # Every record of JSON Lines repeats its keys.
def normalize_name(name: str) -> str:
    """Spell a column's name as the readers know it, whatever its case, spacing or usual synonym."""
    name = re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff").lower())
    return _OTHER_NAMES.get(name, name)


def json_records(path: Path, lines: Iterable[tuple[int, str]], tally: Tally) -> PlacedRecords:
    """Parse numbered lines of JSON Lines. A line that is no object is a bad row."""
    for number, line in lines:
        with tally.guard():
            yield f"{path}:{number}", parse_object(line, path, number, parse_float=str)  # 3.10 is not 3.1.


def record_rows(
    records: PlacedRecords, required: Sequence[str], optional: Sequence[str], tally: Tally, lists: Collection[str]
) -> Iterator[TableRow]:
    """Take the wanted keys of each record as cells. Only those in `lists` may hold lists."""
    for place, record in records:
        tally.note_unused(key for key in record if normalize_name(key) not in (*required, *optional))
        with tally.guard(place):
            cells = _cells_of(record, required, optional, lists)
            tally.changed += any("\ufffd" in cell for cell in cells.values())  # As half a surrogate pair is read.
            yield TableRow(place, cells)


def _cells_of(
    record: Mapping[str, Any], required: Sequence[str], optional: Sequence[str], lists: Collection[str]
) -> dict[str, str]:
    record = {normalize_name(key): value for key, value in record.items()} | dict(record)
    names = [*required, *(name for name in optional if record.get(name) is not None)]
    if not names and not record.keys() & set(optional):
        raise InputError(f"has none of the keys {', '.join(optional)}")
    cells = {}
    for name in names:
        is_list = name in lists and isinstance(record.get(name), list)
        values = record[name] if is_list else [record.get(name)]
        items = [cell for cell in map(as_cell, values) if cell is not None]
        if len(items) < len(values):
            fault = "is neither text nor a number" if name in record else "is missing"
            raise InputError(f"the key {name!r} {fault}")
        cells[name] = ListCell.of(items) if is_list else items[0]
    return cells


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _readings(number: int, line: str) -> Iterator[_Header]:
    for delimiter in _DELIMITERS:
        for cells in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True):
            yield _Header(number, delimiter, [normalize_name(cell) for cell in cells])


def _implied_header(head: list[tuple[int, str]], required: Sequence[str], wanted: Sequence[str]) -> _Header:
    """A tab always separates; another mark only if it gives every line all the columns."""
    if any("\t" in line for _, line in head):
        rows = [line.rstrip("\t").split("\t") for _, line in head]
        width = max(map(len, rows))
        # A first column of numbers is ids, unless it is to be the label.
        has_ids = width > len(required) and required[0] != "label" and all(row[0].strip().isdigit() for row in rows)
        names = ["", *wanted] if has_ids else list(wanted)
        return _Header(0, "\t", (names + [""] * width)[: max(width, len(required))])
    readings = [one for number, line in head for one in _readings(number, line)]
    for delimiter in _DELIMITERS if len(wanted) > 1 else ():
        rows = [one.names for one in readings if one.delimiter == delimiter]
        # Prose has commas too, so a column that may be absent must show itself as a list.
        if all(len(row) == len(wanted) and (wanted == required or row[-1].startswith("[")) for row in rows):
            return _Header(0, delimiter, list(wanted))
    return _Header(0, "\t", list(required))


def _find_header(path: str, head: list[tuple[int, str]], required: Sequence[str]) -> _Header:
    candidates = [candidate for number, line in head for candidate in _readings(number, line)]
    header = max(candidates, key=lambda candidate: len(set(required) & set(candidate.names)))
    if missing := [name for name in required if name not in header.names]:
        found = ", ".join(name[:30] for name in header.names[:10])
        raise InputError(f"{path}:{header.line}: the header lacks the column {' and '.join(missing)}; it has: {found}")
    while not header.names[-1]:
        header.names.pop()
    return header


def _delimited_rows(
    file: TextFile, header: _Header, wanted: Sequence[str], tally: Tally, reading: ReadingConfig
) -> Iterator[TableRow]:
    for name in wanted:
        if header.names.count(name) > 1:
            raise InputError(f"{file.path}:{header.line}: the column {name} appears twice")
    if unused := [name for name in header.names if name and name not in wanted]:
        logger.info("%s: columns not used: %s", file.path, ", ".join(unused))
    columns = {name: header.names.index(name) for name in wanted if name in header.names}
    width = len(header.names)
    quoted = reading.literal_quotes == "false"
    if reading.literal_quotes == "auto":
        quoted = is_quoted(file, header.line, header.delimiter, width)
    # These are the columns of the tables that we write.
    marked = {"label", "text"} if "path" in columns else {"label"}
    if quoted:
        logger.info("%s: reading quoted cells, as a spreadsheet writes them", file.path)
    # A lone cell that spells its column's name may well be a text, and the outputs after it must not shift.
    is_one_text = width == 1 and tally.empty_rows is not None
    records = split_records(file.lines(tally.bad_row), header.line + 1, header.delimiter, quoted)
    for record in _rows_among(records, file.path, width, tally.empty_rows):
        place = f"{file.path}:{record.line}"
        if record.is_blank and "path" in columns:
            tally.drop()
        elif record.is_blank:
            yield TableRow(place, dict.fromkeys(columns, ""))
        elif fault := record.fault(width):
            tally.bad_row(f"{place}: {fault}")
        elif header.line and not is_one_text and _repeats_header(record, columns):
            logger.warning("%s: repeats the header; passed over", place)
        else:
            cells = {name: record.cells[index] for name, index in columns.items()}
            yield TableRow(place, cells | {name: unmarked(cells[name]) for name in marked & cells.keys()})


def _repeats_header(record: Record, columns: Mapping[str, int]) -> bool:
    return all(normalize_name(record.cells[index][:100]) == name for name, index in columns.items())


def _rows_among(records: Iterable[Record], path: Path, width: int, empty_rows: str | None) -> Iterator[Record]:
    """Yield the records that are rows. A blank one may be a gap in the table, or a row of empty cells."""
    keeps_gaps = empty_rows == "keep" or (empty_rows == "auto" and width == 1)
    warns, trailing = empty_rows == "auto", list[Record]()
    for record in records:
        is_spelled_out = empty_rows == "auto" and record.text.startswith('"')  # As "", the way of CSV writers.
        if not record.is_blank or is_spelled_out or empty_rows == "keep":
            yield from trailing
            trailing = []
            yield record
            continue
        if keeps_gaps:
            trailing.append(record)  # Blank lines at the end shift nothing, and editors leave them.
        if warns and (width == 1 or len(record.cells) > 1):
            warns = False
            fate = "get an output unless they end the file" if keeps_gaps else "get no output"
            logger.warning("%s:%d: is blank. Such rows %s; --empty_rows keep or skip decides", path, record.line, fate)
