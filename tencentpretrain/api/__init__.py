"""The Python API. A keyword is a flag's name; bad input raises InputError, with the command's one-line message."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tencentpretrain.api.frames import split_off_rows
from tencentpretrain.api.guard import plain_failures
from tencentpretrain.commands import COMMANDS, execute
from tencentpretrain.errors import InputError, shown, suggest

if TYPE_CHECKING:
    from tencentpretrain.api.loaded_index import LoadedIndex
    from tencentpretrain.api.loaded_model import LoadedModel


@plain_failures()
def load(path: str | os.PathLike[str], task: str | None = None, **flags: Any) -> "LoadedModel":
    """Open any checkpoint, adapter, Hugging Face folder or hf:NAME. Only the original's files need `task` or flags."""
    from tencentpretrain.api.loaded_model import LoadedModel  # It imports torch, which `--help` must not wait for.

    if task is not None and not isinstance(task, str):
        raise InputError(f"task must be a string, not {shown(task)}")
    return LoadedModel(path, task, flags)


@plain_failures()
def train(**flags: Any) -> list[dict[str, Any]]:
    """Train the best model for a corpus and a budget, and return the rows of its metrics file."""
    return _metrics(execute(COMMANDS["train"], *split_off_rows(flags)))


@plain_failures()
def preprocess(**flags: Any) -> None:
    """Turn a corpus into a dataset. `corpus_path` may be the rows themselves: a list, a frame or a data set."""
    execute(COMMANDS["preprocess"], *split_off_rows(flags))


@plain_failures()
def pretrain(**flags: Any) -> list[dict[str, Any]]:
    """Pre-train a model, and return the rows of its metrics file."""
    return _metrics(execute(COMMANDS["pretrain"], flags))


@plain_failures()
def finetune(task: str = "classifier", **flags: Any) -> list[dict[str, Any]]:
    """Fine-tune a model, and return the rows of its metrics file; none if the task makes several runs."""
    tasks = [name.split()[1] for name in COMMANDS if name.startswith("finetune ")]
    if not isinstance(task, str) or task not in tasks:
        nearest = suggest(task, tasks) if isinstance(task, str) else ""
        raise InputError(f"no task {shown(task)}{nearest} (there are: {', '.join(tasks)})")
    return _metrics(execute(COMMANDS[f"finetune {task}"], *split_off_rows(flags)))


@plain_failures()
def build_index(**flags: Any) -> None:
    """Index documents. `corpus_path` may be the rows themselves: a list, a frame or a data set."""
    execute(COMMANDS["build_index"], *split_off_rows(flags))


@plain_failures()
def load_index(path: str | os.PathLike[str], **flags: Any) -> "LoadedIndex":
    """Open an index for searching. Keywords are search.py's flags; the index remembers its model."""
    from tencentpretrain.api.loaded_index import LoadedIndex

    return LoadedIndex(path, flags)


def _metrics(path: Path | None) -> list[dict[str, Any]]:
    if path is None or not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]
