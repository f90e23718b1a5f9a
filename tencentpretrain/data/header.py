"""Find a table's header, or tell that it has none."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tencentpretrain.data.naming import Columns, normalize_name
from tencentpretrain.files.text import TextFile

LINES_ABOVE_HEADER = 20
_DELIMITERS = "\t,;|"
_COLUMN_NAME = re.compile(r"[^\W_]*(_[^\W_]+)?")

Lines = Sequence[tuple[int, str]]


class Header(NamedTuple):
    """The names of a table's columns, on the line that has them, or on line 0 if they are implied."""

    line: int
    delimiter: str
    names: list[str]


def first_lines(file: TextFile) -> list[tuple[int, str]]:
    """Return the numbered lines among which a header may stand, without the blank ones."""
    return list(islice((line for line in file.lines(lambda _: None) if line[1].strip()), LINES_ABOVE_HEADER))


def readings(head: Lines) -> Iterator[Header]:
    """Read each line as a header, with each delimiter."""
    for number, line in head:
        for delimiter in _DELIMITERS:
            for cells in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True):
                yield Header(number, delimiter, [cell.strip() for cell in cells])


def has_header(line: str, name: str, least: int = 2) -> bool:
    """Tell whether the line names this column, among at least `least`."""
    return any(name in map(normalize_name, one.names) and len(one.names) >= least for one in readings([(0, line)]))


def names_all(line: str, columns: Columns, least: int = 2) -> bool:
    """Tell whether the line has a candidate for every column that is needed, among at least `least`."""
    needed = {*columns.required}
    found = (columns.candidates(one.names) for one in readings([(0, line)]) if len(one.names) >= least)
    return any(own and needed <= own.keys() for own in found)


def is_table(file: TextFile, column: str) -> bool:
    """Tell whether a header with this column is near the top. Prose may list the word too, among longer phrases."""
    rows = (list(map(normalize_name, one.names)) for one in readings(first_lines(file)))
    return any(column in names and len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)) for names in rows)


def is_named_a_table(file: TextFile) -> bool:
    """Tell whether the file's name ends in .csv or .tsv, perhaps before the suffix of its compression."""
    return bool({".csv", ".tsv"} & {suffix.lower() for suffix in file.path.suffixes})


def even_header(file: TextFile) -> list[str]:
    """Return the first row, if the rows have as many cells and either they or the file's name look like a table's."""
    head = file.head
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head, newline=None), delimiter=delimiter)
        if not (rows := list(islice(filter(None, reader), LINES_ABOVE_HEADER))):
            break
        names = [cell[:100] for cell in rows[0]]
        is_even = len(names) > 1 and all(len(row) == len(names) for row in rows[:-1])  # The last may be cut.
        has_names = len(rows) > 2 and all(_COLUMN_NAME.fullmatch(normalize_name(name)) for name in names)
        if is_even and (has_names or is_named_a_table(file)):
            return names
    return []


def implied_header(head: Lines, required: Sequence[str], wanted: Sequence[str]) -> Header:
    """Name the columns of a table with no header. A tab always separates; another mark only if it fits every line."""
    if any("\t" in line for _, line in head):
        rows = [line.rstrip("\t").split("\t") for _, line in head]
        width = max(map(len, rows))
        # A first column of numbers is ids, unless it is to be the label.
        has_ids = width > len(required) and required[0] != "label" and all(row[0].strip().isdigit() for row in rows)
        names = ["", *wanted] if has_ids else list(wanted)
        return Header(0, "\t", (names + [""] * width)[: max(width, len(required))])
    for delimiter in _DELIMITERS if len(wanted) > 1 else ():
        rows = [one.names for one in readings(head) if one.delimiter == delimiter]
        # Prose has commas too, so a column that may be absent must show itself as a list.
        if all(len(row) == len(wanted) and (wanted == required or row[-1].startswith("[")) for row in rows):
            return Header(0, delimiter, list(wanted))
    return Header(0, "\t", list(required))


def best_header(rows: Sequence[Header], columns: Columns) -> Header:
    """Return the first of the rows that names the most of the needed columns."""
    needed = {*(columns.required or columns.wanted)}

    def fit(row: Header) -> tuple[int, int, int, int]:
        found = len(needed & columns.candidates(row.names).keys())
        ours = len(needed & {*map(normalize_name, row.names)})
        # One cell such as "text" may well be data, unless only titles stand above it.
        above = (other for other in rows if other.line < row.line and other.delimiter == row.delimiter)
        if found == 1 and not columns.named and any(_width(other) >= _width(row) for other in above):
            found = ours
        return found, ours, -row.line, _width(row)

    return max(rows, key=fit)


def _width(row: Header) -> int:
    return sum(bool(name.strip()) for name in row.names)
