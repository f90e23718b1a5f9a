"""Where the rows of a corpus or of a task's table come from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

PlacedRecords = Iterator[tuple[str, Mapping[str, Any]]]
"""Records, each after the place that an error about it names."""


@dataclass(frozen=True)
class Records:
    """Rows that need no parsing, such as a list of dicts. They are read as the lines of JSON Lines would be."""

    name: str
    rows: Iterable[Mapping[str, Any]]
    """It must be iterable more than once, and must pickle to reach spawned ranks."""

    def __str__(self) -> str:
        return self.name

    def __iter__(self) -> PlacedRecords:
        return ((f"{self.name}:{number}", row) for number, row in enumerate(self.rows, 1))


RowSource = str | Records
"""The path of a file or a folder, or the rows themselves. As text, either is its name."""
