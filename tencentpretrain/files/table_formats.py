"""Write rows of values in the format that a file's suffix names."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.json_text import SpelledNumber, as_unicode, is_null

Rows = Iterable[Sequence[Any]]

_SHEET_ROWS, _CELL_CHARACTERS = 1_048_576, 32_767
_EXACT_IN_A_SHEET = 10**15


def as_text(value: Any) -> str:
    """Spell a value for a cell of text. Lists and objects become JSON."""
    value = _as_json(value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def write_json_lines(file: BinaryIO, path: Path, header: Sequence[str], rows: Rows) -> None:
    """Write an object per row."""
    for row in rows:
        file.write(json.dumps(dict(zip(header, map(_as_json, row), strict=True)), ensure_ascii=False).encode() + b"\n")


def write_parquet(file: BinaryIO, path: Path, header: Sequence[str], rows: Rows) -> None:
    """Write typed columns. The rows are gathered first, since a column's type may show only in its last."""
    pyarrow = import_extra("pyarrow", "tables", f"{path}: writing Parquet")
    from pyarrow import parquet

    gathered, arrays = list(rows), []
    for at in range(len(header)):
        values = [_as_json(row[at]) if isinstance(row[at], str | list) else row[at] for row in gathered]
        try:
            is_flat = not any(isinstance(value, dict) for value in values)  # Keys that vary make no struct.
            array = pyarrow.array(values, from_pandas=True) if is_flat else None
        except (pyarrow.ArrowException, OverflowError, TypeError):  # JSON may mix numbers and texts under one key.
            array = None
        if array is None:
            array = pyarrow.array([None if is_null(value) else as_text(value) for value in values], pyarrow.string())
        arrays.append(array)
    parquet.write_table(pyarrow.table(arrays, names=list(header)), file)


def write_workbook(file: BinaryIO, path: Path, header: Sequence[str], rows: Rows) -> None:
    """Write one sheet, in which a text is never a formula, a link or a number."""
    xlsxwriter = import_extra("xlsxwriter", "tables", f"{path}: writing a workbook")
    with xlsxwriter.Workbook(file, {"in_memory": True, "use_zip64": True}) as book:
        sheet = book.add_worksheet()
        for at, name in enumerate(header):
            sheet.write_string(0, at, name)
        for number, row in enumerate(rows, 1):
            if number >= _SHEET_ROWS:
                raise InputError(f"{path}: a sheet holds only {_SHEET_ROWS:,} rows; write .csv or .parquet")
            for at, value in enumerate(map(_as_json, row)):
                if type(value) in (int, float) and abs(value) < _EXACT_IN_A_SHEET:
                    sheet.write_number(number, at, value)
                elif len(text := as_text(value)) > _CELL_CHARACTERS:
                    limit = f"a cell holds only {_CELL_CHARACTERS:,} characters"
                    raise InputError(f"{path}:{number + 1}: {header[at]} is too long, as {limit}; write .csv")
                elif text.startswith("<r>") and text.endswith("</r>"):  # The library would take it for its own XML.
                    sheet.write_rich_string(number, at, text[0], text[1], text[2:])
                else:
                    sheet.write_string(number, at, text)


TYPED_FORMATS: dict[str, Callable[[BinaryIO, Path, Sequence[str], Rows], None]] = {
    ".jsonl": write_json_lines,
    ".parquet": write_parquet,
    ".xlsx": write_workbook,
}


def _as_json(value: Any) -> Any:
    if isinstance(value, SpelledNumber) and repr(float(value)) == value:
        return float(value)
    if isinstance(value, str):
        return as_unicode(value)
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, int | float) else str(value)
