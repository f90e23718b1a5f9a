"""The inputs of a loaded model's methods: a list, or the rows of a frame."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tencentpretrain.api.frames import frame_records
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.table import selected_records
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, shown
from tencentpretrain.files.json_text import as_cell, is_null

logger = logging.getLogger(__name__)


def listed_inputs(
    inputs: Iterable[Any],
    required: Sequence[str],
    optional: Sequence[str],
    reading: ReadingConfig,
    column_names: Mapping[str, str] | None = None,
) -> list[Any]:
    """Return the inputs as a list. A frame's row, or a dict with the user's own keys, becomes a dict of our columns."""
    tally = Tally(column_names=dict(column_names or {}))
    columns = Columns("inputs", required, optional, reading, tally)
    if records := frame_records("inputs", inputs):
        return [
            _our_columns(row, columns, number) for number, (_, row) in enumerate(selected_records(records, columns))
        ]
    if isinstance(inputs, str | Mapping):
        raise InputError("expected a list of inputs; put a single one in a list")
    try:
        each = iter(inputs)
    except TypeError:
        raise InputError(f"expected a list of inputs, not {shown(inputs)}") from None
    listed = [_our_columns(one, columns, at) if isinstance(one, Mapping) else one for at, one in enumerate(each)]
    if tally.unused_keys:
        logger.warning("inputs: keys not used: %s", ", ".join(tally.unused_keys))
    return listed


def _our_columns(row: Mapping[str, Any], columns: Columns, number: int) -> dict[str, Any]:
    chosen = columns.of_record(row, f"input {number}")
    if lack := columns.lack(chosen, row, "key"):
        raise InputError(f"input {number}: {lack}")
    cells = {}
    for column, key in chosen.items():
        if not is_null(value := row[key]):
            cells[column] = as_cell(value) if isinstance(value, int | float) else value
        elif column in columns.required:
            raise InputError(f"input {number}: the key {key!r} holds null, which is no text")
    return cells
