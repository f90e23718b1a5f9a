"""The one table reader: TSV as the original has it, what spreadsheets save instead, and JSON Lines."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.data.dialect import is_quoted, split_records
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_cell, parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20


class TableRow(NamedTuple):
    place: str  # file:line
    cells: dict[str, str]


def read_table(
    path: str, required: Sequence[str], optional: Sequence[str], tally: Tally, encoding: str | None = None
) -> Iterator[TableRow]:
    """Stream the data rows. The caller counts those that it gets; `tally` hears of the unreadable ones."""
    file = TextFile(path, encoding)
    head = list(islice((line for line in file.lines(lambda _: None) if line[1].strip()), _LINES_ABOVE_HEADER))
    if not head:
        raise InputError(f"{path}: is empty; expected a header row with the columns {', '.join(required)}")
    if head[0][1].lstrip().startswith("{"):
        return _json_rows(file, required, optional, tally)
    return _delimited_rows(file, _find_header(path, head, required), [*required, *optional], tally)


def normalize_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff").lower())


def json_cells(
    line: str, path: Path, number: int, required: Sequence[str], optional: Sequence[str], tally: Tally
) -> dict[str, str]:
    record = parse_object(line, path, number)
    tally.note_unused(key for key in record if normalize_name(key) not in (*required, *optional))
    record = {normalize_name(key): value for key, value in record.items()} | record
    names = [*required, *(name for name in optional if record.get(name) is not None)]
    if not names and not record.keys() & set(optional):
        raise InputError(f"{path}:{number}: has none of the keys {', '.join(optional)}")
    cells = {}
    for name in names:
        if (cell := as_cell(record.get(name))) is None:
            fault = "is neither text nor a number" if name in record else "is missing"
            raise InputError(f"{path}:{number}: the key {name!r} {fault}")
        cells[name] = cell
    return cells


def _json_rows(file: TextFile, required: Sequence[str], optional: Sequence[str], tally: Tally) -> Iterator[TableRow]:
    for number, line in file.lines(tally.bad_row):
        if line.strip():
            try:
                cells = json_cells(line, file.path, number, required, optional, tally)
            except InputError as error:
                tally.bad_row(str(error))
            else:
                yield TableRow(f"{file.path}:{number}", cells)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(path: str, head: list[tuple[int, str]], required: Sequence[str]) -> _Header:
    candidates = [
        _Header(number, delimiter, [normalize_name(cell) for cell in cells])
        for number, line in head
        for delimiter in _DELIMITERS
        for cells in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
    ]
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
        elif all(normalize_name(record.cells[index][:100]) == name for name, index in columns.items()):
            logger.warning("%s: repeats the header; passed over", place)
        else:
            yield TableRow(place, {name: record.cells[index] for name, index in columns.items()})
