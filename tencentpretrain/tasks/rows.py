"""Turn the Python values that a caller passes to `predict` into a task's rows."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tencentpretrain.data.table import ListCell, TableRow
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_unicode, is_unicode
from tencentpretrain.tasks.base import Task

logger = logging.getLogger(__name__)

_LISTS = ("choice", "candidates")


def checked_row(task: Task, given: Any, number: int) -> TableRow:
    """Make a row of a text or a path, of a tuple of the task's columns, or of a dict of them by name."""
    columns = (*task.inputs, *task.optional_inputs)
    needed = [name for name, always in task.columns.items() if always] if task.columns else task.inputs
    values = given if isinstance(given, tuple) else (given,)
    cells = given if isinstance(given, Mapping) else dict(zip(columns, values, strict=False))
    if len(values) > len(columns) or not set(needed) <= set(cells) <= set(columns):
        raise InputError(f"input {number}: {task.name} takes {', '.join(columns)}, and needs {', '.join(needed)}")
    if task.columns and (unseen := set(cells) - set(task.columns)):
        raise InputError(f"input {number}: this model was trained without {', '.join(unseen)}")
    return TableRow(f"input {number}", {name: _checked_cell(task, name, cell, number) for name, cell in cells.items()})


def checked_text(value: Any, number: int) -> str:
    """Return a text or a path as a string, and refuse anything else as input `number`."""
    text = _checked_string(value, number)
    if not is_unicode(text):
        logger.warning("input %d: holds lone surrogates, which are read as U+FFFD", number)
    return as_unicode(text)


def _checked_string(value: Any, number: int) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"input {number}: expected a text, not {type(value).__name__}")
    return os.fsdecode(value)


def _checked_cell(task: Task, name: str, cell: Any, number: int) -> Any:
    if name in _LISTS:
        if not isinstance(cell, list | tuple):
            raise InputError(f"input {number}: {name} must be a list of texts")
        return [checked_text(item, number) for item in cell]
    if isinstance(cell, list) and name in task.list_columns:
        return ListCell.of([checked_text(item, number) for item in cell])
    if isinstance(cell, list) and name == "content":  # ChID's passages, which its task checks.
        return [checked_text(item, number) if isinstance(item, str) else item for item in cell]
    if name == "path":  # A file's name need not be UTF-8.
        return _checked_string(cell, number)
    return checked_text(cell, number)
