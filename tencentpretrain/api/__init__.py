"""The Python API. A keyword is a flag's name; bad input raises InputError, with the command's one-line message."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tencentpretrain.cli import execute
from tencentpretrain.cli.commands import COMMANDS
from tencentpretrain.errors import InputError, suggest

if TYPE_CHECKING:
    from tencentpretrain.api.loaded_model import LoadedModel


def load(path: str | os.PathLike[str], task: str | None = None, **flags: Any) -> "LoadedModel":
    """Any checkpoint, adapter, Hugging Face folder or hf:NAME. Only the original's files need `task` or flags."""
    from tencentpretrain.api.loaded_model import LoadedModel  # It imports torch, which `--help` must not wait for.

    return LoadedModel(os.fspath(path), task, flags)


def preprocess(**flags: Any) -> None:
    execute(COMMANDS["preprocess"], flags)


def pretrain(**flags: Any) -> list[dict[str, Any]]:
    """Returns the rows of the run's metrics file."""
    return _metrics(execute(COMMANDS["pretrain"], flags)["output_model_path"])


def finetune(task: str = "classifier", **flags: Any) -> list[dict[str, Any]]:
    """Returns the rows of the run's metrics file; none if the task makes several runs."""
    tasks = [name.split()[1] for name in COMMANDS if name.startswith("finetune ")]
    if task not in tasks:
        raise InputError(f"no task {task!r}{suggest(task, tasks)} (there are: {', '.join(tasks)})")
    return _metrics(execute(COMMANDS[f"finetune {task}"], flags)["output_model_path"])


def _metrics(output: str) -> list[dict[str, Any]]:
    path = Path(f"{output}.metrics.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
