"""The file of predictions. Its suffix names the format, and any other name gets the task's own."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tencentpretrain.config.run import PredictConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.cells import plain_line, table_line
from tencentpretrain.files.table_formats import TYPED_FORMATS, as_text
from tencentpretrain.inference.predictor import PredictedRow
from tencentpretrain.tasks import Task
from tencentpretrain.tasks.base import Result


def write_predictions(task: Task, rows: Iterable[PredictedRow]) -> None:
    """Write --prediction_path. A skipped row gets empty cells, so that the rows stay aligned."""
    config, own = task.group(PredictConfig), task.header()
    path = Path(config.prediction_path)
    suffix = path.suffix.lower()
    if config.plain_cells and suffix in (".parquet", ".xlsx"):
        raise InputError(f"--plain_cells writes tab-separated text, which {path} must not hold")
    is_named = suffix in (*TYPED_FORMATS, ".csv") and suffix != task.own_suffix and not config.plain_cells
    by_label = task.chance_columns() if is_named else []
    own += by_label
    header = [*_kept_names(config.keep_columns, own), *own]

    def chances(result: Result) -> list[float]:
        return task.label_chances(result) if by_label else []

    with write_atomically(path) as file:
        if not is_named and not config.keep_columns:
            task.write(file, (result for _, result in rows))
        elif suffix in TYPED_FORMATS and not config.plain_cells:
            nothing: list[Any] = [None] * len(own)
            values = (
                [*kept, *([*task.values(result), *chances(result)] if result else nothing)] for kept, result in rows
            )
            TYPED_FORMATS[suffix](file, path, header, values)
        else:
            delimiter = "," if suffix == ".csv" else "\t"
            file.write(plain_line(header) if config.plain_cells else table_line(header, delimiter))
            for kept, result in rows:
                predicted = [*task.cells(result), *map(as_text, chances(result))] if result else [""] * len(own)
                cells = [*map(as_text, kept), *predicted]
                file.write(plain_line(cells) if config.plain_cells else table_line(cells, delimiter))


def _kept_names(kept: Sequence[str], own: Sequence[str]) -> list[str]:
    """The prediction keeps its name, so a copied `label` becomes `input_label`."""
    names: list[str] = []
    for name in kept:
        while name in (*own, *names):
            name = f"input_{name}"
        names.append(name)
    return names
