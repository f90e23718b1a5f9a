"""The one table reader: TSV as the original has it, what spreadsheets save instead, and JSON Lines."""

import csv
import functools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.data.dialect import is_quoted, split_records
from tencentpretrain.data.source import PlacedRecords, Records, RowSource
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_cell, parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_COLUMN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")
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


def read_table(
    source: RowSource,
    required: Sequence[str],
    optional: Sequence[str],
    tally: Tally,
    encoding: str | None = None,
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
    file, wanted = TextFile(source, encoding), [*required, *optional]
    if not (head := first_lines(file)):
        raise InputError(f"{source}: is empty; expected a header row with the columns {', '.join(required)}")
    if head[0][1].lstrip().startswith("{"):
        lines = (line for line in file.lines(tally.bad_row) if line[1].strip())
        return record_rows(json_records(file.path, lines, tally), required, optional, tally, lists)
    # Below the first line, a lone word is more likely a row than a header.
    if headless and not any(has_header(line, required[0], least=2 if at else 1) for at, (_, line) in enumerate(head)):
        is_led = len(required) == 1 and all(line.rstrip("\t").count("\t") == len(leading) for _, line in head)
        names = [*leading, *required] if is_led else [*required]
        header = _implied_header(head, names, [*names, *implied])
        logger.info("%s: has no header, so its columns are taken as: %s", source, ", ".join(filter(None, header.names)))
        return _delimited_rows(file, header, wanted, tally)
    return _delimited_rows(file, _find_header(source, head, required), wanted, tally)


def is_table(file: TextFile, column: str) -> bool:
    """Tell whether a header with this column is near the top. Prose may list the word too, among longer phrases."""
    readings = (one.names for number, line in first_lines(file) for one in _readings(number, line))
    return any(column in names and len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)) for names in readings)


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
            yield TableRow(place, _cells_of(record, required, optional, lists))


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


def _delimited_rows(file: TextFile, header: _Header, wanted: Sequence[str], tally: Tally) -> Iterator[TableRow]:
    for name in wanted:
        if header.names.count(name) > 1:
            raise InputError(f"{file.path}:{header.line}: the column {name} appears twice")
    if unused := [name for name in header.names if name and name not in wanted]:
        logger.info("%s: columns not used: %s", file.path, ", ".join(unused))
    columns = {name: header.names.index(name) for name in wanted if name in header.names}
    width = len(header.names)
    quoted = is_quoted(file, header.line, header.delimiter, width)
    if quoted:
        logger.info("%s: reading quoted cells, as a spreadsheet writes them", file.path)
    for record in split_records(file.lines(tally.bad_row), header.line + 1, header.delimiter, quoted):
        place = f"{file.path}:{record.line}"
        if fault := record.fault(width):
            tally.bad_row(f"{place}: {fault}")
        elif header.line and all(normalize_name(record.cells[index][:100]) == name for name, index in columns.items()):
            logger.warning("%s: repeats the header; passed over", place)
        else:
            yield TableRow(place, {name: record.cells[index] for name, index in columns.items()})
