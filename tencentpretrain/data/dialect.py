"""Are the quotation marks in a table a spreadsheet's, or part of the text?

The original's TSV files are never quoted, and their texts may well begin with a quotation mark. So the whole file
is read both ways. The reading with fewer broken rows wins; if they tie, a TSV needs evidence that a program quoted it.
"""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tencentpretrain.files.text import MAX_LINE_CHARACTERS, TextFile

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class Record(NamedTuple):
    """One row of a table, from the line on which it starts."""

    line: int
    text: str
    cells: list[str]
    error: str | None = None

    def fault(self, width: int) -> str | None:
        """Say why the row does not fit a header of this width, or return None."""
        if self.error or (len(self.cells) >= width and not "".join(self.cells[width:]).strip()):
            return self.error
        return f"{len(self.cells)} cells, but the header has {width}"


def split_records(lines: Iterable[tuple[int, str]], start: int, delimiter: str, quoted: bool) -> Iterator[Record]:
    """Return the records from line `start` on, without the blank ones."""
    lines = (line for line in lines if line[0] >= start)
    plain = (Record(number, line, line.split(delimiter)) for number, line in lines)
    records = _quoted_records(lines, delimiter) if quoted else plain
    return (record for record in records if record.error or any(cell.strip() for cell in record.cells))


def is_quoted(file: TextFile, header_line: int, delimiter: str, width: int) -> bool:
    """Tell whether the file's quotation marks enclose its cells."""

    def records(quoted: bool) -> Iterator[Record]:
        return split_records(file.lines(lambda _: None), header_line, delimiter, quoted)

    plain_faults, has_leading_quote = 0, False
    for record in records(quoted=False):
        plain_faults += bool(record.fault(width))
        has_leading_quote = has_leading_quote or any(cell.lstrip(" ").startswith('"') for cell in record.cells)
    if not has_leading_quote:
        return False
    quoted_faults = sum(bool(record.fault(width)) for record in records(quoted=True))
    if plain_faults != quoted_faults:
        return quoted_faults < plain_faults
    return delimiter != "\t" or _quoted_by_a_program(records(quoted=True))


def _quoted_records(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Record]:
    consumed: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line[1] + "\n"

    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    while True:
        try:
            cells, error = next(reader), None
        except StopIteration:
            return
        except csv.Error:
            cells, error = [], f"a quoted cell is not closed properly, by line {consumed[-1][0]}"
        yield Record(consumed[0][0], "\n".join(line for _, line in consumed), cells, error)
        consumed.clear()


def _quoted_by_a_program(records: Iterator[Record]) -> bool:
    """A program quotes every cell that holds a quotation mark, and others by a rule: all, all text, or all commas."""
    header_is_quoted = next(records).text.startswith('"')
    doubled_quote = quoted_comma = bare_comma = False
    for record in records:
        position = 0
        for cell in record.cells:
            if record.text.startswith('"', position):
                doubled_quote |= '"' in cell
                quoted_comma |= "," in cell
                position += 2 + cell.count('"')
            elif '"' in cell:
                return header_is_quoted
            else:
                bare_comma |= "," in cell
            position += len(cell) + 1
    return header_is_quoted or doubled_quote or (quoted_comma and not bare_comma)
