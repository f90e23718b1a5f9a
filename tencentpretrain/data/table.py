"""The one reader of rows: delimited text, workbooks, JSON Lines, a JSON list, Parquet, Arrow and rows in memory."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.dialect import Record, is_quoted, split_records
from tencentpretrain.data.header import (
    LINES_ABOVE_HEADER,
    Header,
    Lines,
    best_header,
    first_lines,
    has_header,
    implied_header,
    names_all,
    readings,
)
from tencentpretrain.data.naming import Columns, normalize_name
from tencentpretrain.data.opening import Opened, open_shards
from tencentpretrain.data.source import PlacedRecords, Records, RowSource
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, shown
from tencentpretrain.files.cells import unmarked
from tencentpretrain.files.json_list import is_json_list, list_items
from tencentpretrain.files.json_text import SpelledNumber, as_cell, is_null, parse_json, parse_object
from tencentpretrain.files.text import MAX_LINE_CHARACTERS, TextFile
from tencentpretrain.files.workbook import Workbook

logger = logging.getLogger(__name__)

_DETECTED = ReadingConfig()
_OPENS_A_LONG_OBJECT = re.compile(r'\s*\{ *[\r\n]\s*"[^"\n]*"\s*:')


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
    source: RowSource | Opened,
    required: Sequence[str],
    optional: Sequence[str],
    tally: Tally,
    reading: ReadingConfig = _DETECTED,
    lists: Collection[str] = (),
    headless: bool = False,
    implied: Sequence[str] = (),
    leading: Sequence[str] = (),
    nested: Collection[str] = (),
) -> Iterator[TableRow]:
    """Stream the data rows. The caller counts those that it gets; `tally` hears of the unreadable ones.

    In records the columns in `lists` may hold lists, and those in `nested` keep their lists and objects.
    A `headless` table may leave out its header; its columns are then the required ones, and perhaps the `implied`
    ones. A lone required column may also follow the `leading` ones.
    """

    def rows_of(file: Opened) -> Iterator[TableRow]:
        columns = Columns(file, required, optional, reading, tally)
        if isinstance(file, Records):
            return record_rows(selected_records(file, columns), columns, tally, lists, nested)
        if isinstance(file, Workbook):
            return _sheet_rows(file, columns, tally)
        if is_json_list(file):
            return record_rows(_list_records(file, tally), columns, tally, lists, nested)
        refuse_long_object(file)
        if not (head := first_lines(file)):
            raise _empty(columns)
        if head[0][1].lstrip().startswith("{"):
            lines = (line for line in file.lines(tally.bad_row) if line[1].strip())
            return record_rows(json_records(file.path, lines, tally), columns, tally, lists, nested)
        if headless and not _has_header(head, columns, tally):
            is_led = len(required) == 1 and all(line.rstrip("\t").count("\t") == len(leading) for _, line in head)
            names = [*leading, *required] if is_led else [*required]
            header = implied_header(head, names, [*names, *implied])
            logger.info(
                "%s: has no header, so its columns are taken as: %s", file, ", ".join(filter(None, header.names))
            )
        else:
            header = best_header(list(readings(head)), columns)
            while header.names and not header.names[-1]:
                header.names.pop()
        return _delimited_rows(file, header, columns, tally, reading)

    return chain.from_iterable(map(rows_of, open_shards(source, reading)))


def is_long_object(file: TextFile) -> bool:
    """Tell whether the file begins with one JSON object over several lines."""
    return bool(_OPENS_A_LONG_OBJECT.match(file.head))


def refuse_long_object(file: TextFile) -> None:
    """Refuse one JSON object over several lines, which would otherwise pass for text or for broken lines."""
    if is_long_object(file):
        raise InputError(f"{file}: is a JSON object over several lines, but a JSON list or JSON Lines is needed")


def selected_records(source: Records, columns: Columns) -> PlacedRecords:
    """Return the records, without the columns that are not needed if the source can leave them out."""
    if source.columns is None:
        return source.read()
    chosen = columns.of_header(source.columns, source)
    return source.read([*chosen.values(), *columns.kept])


def json_records(path: Path, lines: Iterable[tuple[int, str]], tally: Tally) -> PlacedRecords:
    """Parse numbered lines of JSON Lines. A line that is no object is a bad row."""
    for number, line in lines:
        with tally.guard():
            yield f"{path}:{number}", parse_object(line, path, number, parse_float=SpelledNumber)


def record_rows(
    records: PlacedRecords, columns: Columns, tally: Tally, lists: Collection[str], nested: Collection[str] = ()
) -> Iterator[TableRow]:
    """Take the wanted keys of each record as cells. Only those in `lists` may hold lists."""
    has_schema = isinstance(columns.source, Records) and columns.source.columns is not None
    for place, record in records:
        if isinstance(record, str):
            record = {columns.named.get(columns.wanted[0], columns.wanted[0]): record}
            if len(columns.required) > 1:
                raise InputError(f"{place}: is a bare text, but a row needs {' and '.join(columns.required)}")
        if not isinstance(record, Mapping):
            tally.bad_row(f"{place}: expected an object or a text, not {shown(record)}")
            continue
        chosen = columns.of_record(record, place)
        tally.keep(map(record.get, columns.kept))
        with tally.guard(place):
            if lack := columns.lack(chosen, record, "key"):
                raise InputError(lack)
            filled = (
                column for column, key in chosen.items() if column in columns.required or not is_null(record[key])
            )
            cells = {}
            for column in filled:
                value = record[chosen[column]]
                if column in nested and isinstance(value, list | tuple | Mapping):
                    cells[column] = _without_nulls(value) if has_schema else value
                else:
                    cells[column] = _cell(chosen[column], value, column in lists)
            tally.changed += any("\ufffd" in str(cell) for cell in cells.values())  # As half a surrogate pair is read.
            yield TableRow(place, cells)


def _without_nulls(value: Any) -> Any:
    """A schema gives each object every key that any row has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def _cell(key: str, value: Any, may_be_list: bool) -> str:
    is_list = isinstance(value, list | tuple)
    values = value if is_list and may_be_list else [value]
    items = [cell for cell in map(as_cell, values) if cell is not None]
    if len(items) < len(values):
        wrong = next(one for one in values if as_cell(one) is None)
        kind = "null" if is_null(wrong) else f"a {type(wrong).__name__}"
        raise InputError(f"the key {key!r} holds {kind}, which is neither text nor a number")
    cell = ListCell.of(items) if is_list else items[0]
    if len(cell) > MAX_LINE_CHARACTERS:
        raise InputError(f"the key {key!r} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return cell


def _list_records(file: TextFile, tally: Tally) -> PlacedRecords:
    for number, (line, text) in enumerate(list_items(file), 1):
        with tally.guard():
            yield f"{file}:{line}: item {number}", parse_json(text, file.path, line, parse_float=SpelledNumber)


def _empty(columns: Columns) -> InputError:
    needed = ", ".join(columns.required or columns.wanted[:1])
    return InputError(f"{columns.source}: is empty; expected a header row with the columns {needed}")


def _has_header(head: Lines, columns: Columns, tally: Tally) -> bool:
    """A lone word is more likely a row than a header, unless it comes first and is the very name that is expected."""
    first = columns.required[0]
    if columns.named or names_all(head[0][1], columns):
        return True
    if has_header(head[0][1], normalize_name(tally.column_names.get(first, first)), least=1):
        return True
    return any(has_header(line, first, least=2 if at else 1) for at, (_, line) in enumerate(head))


def _sheet_rows(book: Workbook, columns: Columns, tally: Tally) -> Iterator[TableRow]:
    filled = (Header(number, "", cells) for number, cells in book.rows() if "".join(cells).strip())
    if not (head := list(islice(filled, LINES_ABOVE_HEADER))):
        raise _empty(columns)
    header = best_header(head, columns)
    chosen = columns.of_header(header.names, f"{book}:{header.line}")
    records = (Record(number, "", cells) for number, cells in book.rows() if number > header.line)
    return _rows_below(header, records, columns, chosen, tally)


def _delimited_rows(
    file: TextFile, header: Header, columns: Columns, tally: Tally, reading: ReadingConfig
) -> Iterator[TableRow]:
    chosen = columns.of_header(header.names, f"{file}:{header.line}" if header.line else file)
    quoted = reading.literal_quotes == "false"
    if reading.literal_quotes == "auto":
        quoted = is_quoted(file, header.line, header.delimiter, len(header.names))
    if quoted:
        logger.info("%s: reading quoted cells, as a spreadsheet writes them", file)
    records = split_records(file.lines(tally.bad_row), header.line + 1, header.delimiter, quoted)
    # These are the columns of the tables that we write.
    marked = ({"label", "text"} if "path" in chosen else {"label"}) & chosen.keys()
    for row in _rows_below(header, records, columns, chosen, tally):
        row.cells.update({name: unmarked(row.cells[name]) for name in marked})
        yield row


def _rows_below(
    header: Header, records: Iterable[Record], columns: Columns, chosen: Mapping[str, str], tally: Tally
) -> Iterator[TableRow]:
    places = {column: header.names.index(name) for column, name in chosen.items()}
    kept, width = list(map(header.names.index, columns.kept)), len(header.names)
    # A lone cell that spells its column's name may well be a text, and the outputs after it must not shift.
    is_one_text = width == 1 and tally.empty_rows is not None
    for record in _rows_among(records, columns.source, width, tally.empty_rows):
        place = f"{columns.source}:{record.line}"
        if record.is_blank and "path" in places:
            tally.drop()
        elif record.is_blank:
            tally.keep("" for _ in kept)
            yield TableRow(place, dict.fromkeys(places, ""))
        elif fault := record.fault(width):
            tally.bad_row(f"{place}: {fault}")
        elif header.line and not is_one_text and _repeats_header(record, header, places):
            logger.warning("%s: repeats the header; passed over", place)
        else:
            tally.keep(record.cells[index] for index in kept)
            yield TableRow(place, {column: record.cells[index] for column, index in places.items()})


def _repeats_header(record: Record, header: Header, places: Mapping[str, int]) -> bool:
    # Under a name such as "content", a row must repeat every name, since one word may be its text.
    is_ours = all(normalize_name(header.names[index]) == column for column, index in places.items())
    indices = places.values() if is_ours else range(len(header.names))
    return all(normalize_name(record.cells[index][:100]) == normalize_name(header.names[index]) for index in indices)


def _rows_among(records: Iterable[Record], path: object, width: int, empty_rows: str | None) -> Iterator[Record]:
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
