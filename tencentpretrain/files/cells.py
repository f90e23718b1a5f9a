"""Rows of the tables that we write. They read back as written, and a spreadsheet takes no cell for a formula."""

import re
from collections.abc import Iterable

# Apostrophes count as part of the opening, so that the mark can always be told from the text.
_OPENS_A_FORMULA = re.compile(r"'*\s*[=+\-@]")
_NUMBER_OR_SIGNS = re.compile(r"[-+]*|[-+]?(\d+|\d*\.\d+|inf)(e[-+]?\d+)?")
_NEEDS_QUOTES = {"\t": re.compile(r'^"|[\t\r\n]'), ",": re.compile(r'^ |[",\r\n]')}


def table_line(cells: Iterable[str], delimiter: str = "\t") -> bytes:
    """Return a row with tabs or commas, quoted only where a CSV reader would otherwise get other cells."""
    line = delimiter.join(_quoted(f"'{cell}" if _is_formula(cell) else cell, delimiter) for cell in cells)
    return (f"{line}\n" if line.strip(" ") else f'"{line}"\n').encode()  # Readers pass over a blank line.


def plain_line(cells: Iterable[str]) -> bytes:
    """Return a row as the original writes it, with a space for whatever would break the table."""
    return ("\t".join(re.sub(r"[\t\r\n]", " ", cell) for cell in cells) + "\n").encode()


def unmarked(cell: str) -> str:
    """Take off the apostrophe by which `table_line` keeps a cell from being a formula."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    """Labels such as -1 and rows of logits begin like a formula, but are none."""
    return bool(_OPENS_A_FORMULA.match(cell)) and not all(map(_NUMBER_OR_SIGNS.fullmatch, re.split("[ ,|]", cell)))


def _quoted(cell: str, delimiter: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES[delimiter].search(cell) else cell
