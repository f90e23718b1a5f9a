"""Read an Excel workbook's first sheet as rows of text."""

import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError, import_extra

logger = logging.getLogger(__name__)

MAX_XML_BYTES = 1_000_000_000  # The library holds a whole sheet in memory.


def is_workbook(path: Path) -> bool:
    """Tell a workbook by its name or its content."""
    if path.suffix.lower() == ".xlsx":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


class Workbook:
    """Holds the first visible sheet that has any cell."""

    def __init__(self, path: Path) -> None:
        calamine = import_extra("python_calamine", "tables", f"{path}: reading a workbook")
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
            if size > MAX_XML_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {MAX_XML_BYTES:,} bytes; save it as CSV")
            with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
                names = [one.name for one in book.sheets_metadata if one.visible == calamine.SheetVisibleEnum.Visible]
                self._sheet = next((sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height), None)
        except (calamine.CalamineError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise InputError(f"{path}: cannot be read as a workbook: {error}") from error
        if self._sheet is not None and (later := names[names.index(self._sheet.name) + 1 :]):
            logger.warning("%s: only the sheet %s is read, not %s", path, self._sheet.name, ", ".join(later))

    def __str__(self) -> str:
        return str(self.path)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's cells, after the number that the spreadsheet shows for it."""
        if self._sheet is not None:
            yield from ((number, list(map(_as_text, row))) for number, row in enumerate(self._sheet.iter_rows(), 1))


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:  # A workbook has no other numbers.
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)
