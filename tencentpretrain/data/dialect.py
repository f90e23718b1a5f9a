"""Are the quotation marks in a table a spreadsheet's, or part of the text?

The original's TSV files are never quoted, and their texts may well begin with a quotation mark. So the whole file
is read both ways. The reading with fewer broken rows wins; if they tie, a TSV needs evidence that a program quoted it.
"""

import csv
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tencentpretrain.files.text import MAX_LINE_CHARACTERS, TextFile

logger = logging.getLogger(__name__)

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class Record(NamedTuple):
    """One row of a table, from the line on which it starts."""

    line: int
    text: str
    cells: list[str]
    error: str | None = None

    @property
    def is_blank(self) -> bool:
        """Tell whether no cell holds anything."""
        return not self.error and not any(cell.strip() for cell in self.cells)

    def fault(self, width: int) -> str | None:
        """Say why the row does not fit a header of this width, or return None."""
        if self.error or (len(self.cells) >= width and not "".join(self.cells[width:]).strip()):
            return self.error
        return f"{len(self.cells)} cells, but the header has {width}"


def split_records(lines: Iterable[tuple[int, str]], start: int, delimiter: str, quoted: bool) -> Iterator[Record]:
    """Return the records from line `start` on, the blank ones too."""
    lines = (line for line in lines if line[0] >= start)
    plain = (Record(number, line, line.split(delimiter)) for number, line in lines)
    return _quoted_records(lines, delimiter) if quoted else plain


def is_quoted(file: TextFile, header_line: int, delimiter: str, width: int) -> bool:
    """Tell whether the file's quotation marks enclose its cells, and warn if that decides how many rows it has."""

    def records(quoted: bool) -> Iterator[Record]:
        every = split_records(file.lines(lambda _: None), header_line, delimiter, quoted)
        return (record for record in every if not record.is_blank or '"' in record.text)

    plain = _survey(records(quoted=False), width)
    if not plain.has_leading_quote:
        return False
    quoted = _survey(records(quoted=True), width)
    joins_rows = quoted.rows < plain.rows
    if plain.faults != quoted.faults:
        verdict = quoted.faults < plain.faults
    else:
        # In a single column, a cell of several lines breaks no row, and is evidence itself.
        is_csv = delimiter != "\t" or (width == 1 and ".csv" in file.path.suffixes)
        verdict = is_csv or (joins_rows and width == 1) or _quoted_by_a_program(records(quoted=True))
    if joins_rows and quoted.faults <= plain.faults:
        logger.warning(
            "%s: has %d rows if its quotation marks enclose cells, and %d if they are text; "
            "reading the %s, which --literal_quotes %s changes",
            file.path,
            quoted.rows - bool(header_line),
            plain.rows - bool(header_line),
            *(("former", "true") if verdict else ("latter", "false")),
        )
    return verdict


class _Survey(NamedTuple):
    rows: int  # The sound ones.
    faults: int
    has_leading_quote: bool


def _survey(records: Iterable[Record], width: int) -> _Survey:
    count, faults, has_leading_quote = 0, 0, False
    for record in records:
        count += 1
        faults += bool(record.fault(width))
        has_leading_quote = has_leading_quote or any(cell.lstrip(" ").startswith('"') for cell in record.cells)
    return _Survey(count - faults, faults, has_leading_quote)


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
    """A program quotes every cell that holds a quotation mark, and others by a rule: all, all text, or all commas.

    Even one that quotes sparingly, as we do, has to quote a lone empty cell and one that begins with a quotation mark.
    """
    header_is_quoted = next(records).text.startswith('"')
    doubled_quote = quoted_comma = bare_comma = had_to = bare_quote = False
    for record in records:
        position = 0
        for cell in record.cells:
            if record.text.startswith('"', position):
                had_to |= cell.startswith('"') or record.text == '""'
                doubled_quote |= '"' in cell
                quoted_comma |= "," in cell
                position += 2 + cell.count('"')
            elif '"' in cell:
                bare_quote = True
            else:
                bare_comma |= "," in cell
            position += len(cell) + 1
    if header_is_quoted or had_to:
        return True
    return not bare_quote and (doubled_quote or (quoted_comma and not bare_comma))
