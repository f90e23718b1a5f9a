"""Where the rows of a corpus or of a task's table come from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tencentpretrain.errors import InputError

PlacedRecords = Iterator[tuple[str, Any]]
"""Records, each after the place that an error about it names. A record is a dict, or a bare text."""
ClassNames = Mapping[str, Sequence[str]]
"""For each column that holds the ids of classes, what they stand for."""


class Records:
    """Rows that need no parsing, such as a list of dicts. They are read as the lines of JSON Lines would be.

    A subclass that knows its `columns` beforehand reads only those that are asked for. Rows in memory must pickle
    to reach spawned ranks.
    """

    size = bytes_read = 0
    """Of the file, if there is one."""

    def __init__(
        self, name: str, rows: Any, columns: Sequence[str] | None = None, class_names: ClassNames | None = None
    ) -> None:
        self.name, self.rows, self.columns, self._class_names = name, rows, columns, class_names or {}

    def __str__(self) -> str:
        return self.name

    def read(self, columns: Sequence[str] | None = None) -> PlacedRecords:
        """Yield the records, counted from 1, with at least these of the columns, or with all."""
        rows = self._select(list(dict.fromkeys(columns or self.columns or ())))
        if self._class_names:
            rows = map(self._with_class_names, rows)
        return ((f"{self.name}:{number}", row) for number, row in enumerate(rows, 1))

    def _select(self, columns: list[str]) -> Iterable[Any]:
        return self.rows

    def _with_class_names(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {key: _class_name(row[key], names) for key, names in self._class_names.items() if key in row}


def _class_name(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_class_name(part, names) for part in value]
    if type(value) is not int or value >= len(names):
        return value
    return names[value] if value >= 0 else None  # -1 marks a row that has no label.


RowSource = str | Records
"""The path of a file or a folder, or the rows themselves. As text, either is its name."""


def name_in_memory(keyword: str) -> str:
    """Return what stands in the settings, and in messages, for rows that the API was given in place of a path."""
    return f"<{keyword}>"


def source_at(path: str, in_memory: Mapping[str, Records]) -> RowSource:
    """Return the rows that a path stands for, or else the path."""
    if path in in_memory:
        return in_memory[path]
    if path == name_in_memory(path[1:-1]):  # A resumed run inherits the name, but not the rows.
        raise InputError(f"{path}: the saved run was given these rows in memory; give {path[1:-1]} again")
    return path
