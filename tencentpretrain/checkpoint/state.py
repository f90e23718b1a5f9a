"""The resume state: everything that a run needs to go on exactly where it stopped."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.torch_file import check_version, read_torch_file, write_torch_file
from tencentpretrain.errors import InputError

VERSION = 1
STATE_FILE = "state.pt"  # All of the state is one file, so that one rename replaces it whole.


@dataclass
class Progress:
    """How far a run has come."""

    updates: int = 0
    tokens: int = 0
    examples: int = 0
    flops: float = 0.0  # Since the last report.
    seconds: float = 0.0
    reported_tokens: int = 0
    reported_seconds: float = 0.0
    best_score: float | None = None
    stale_validations: int = 0  # Since the best.
    finished: bool = False
    checkpoints: list[int] = field(default_factory=list)  # Steps of the numbered checkpoints that the run has kept.
    confusion: dict[str, Any] = field(default_factory=dict)  # A classifier's latest: split, step and matrix.
    rows: list[str] = field(default_factory=list)  # Of the metrics file.


@dataclass(frozen=True)
class State:
    """A run at the moment of a save."""

    path: Path
    progress: Progress
    settings: Mapping[str, Any]
    identity: Mapping[str, Any]
    """What must not change on resuming, by the name that an error gives it."""
    about: CheckpointAbout
    weights: Mapping[str, Any]
    engine: Mapping[str, Any]
    window: Mapping[str, Any]
    order: Mapping[str, Any] = field(default_factory=dict)
    """A mixture's weights, and where each dataset stood when they began."""


def write_state(state: State) -> None:
    """Replace the state in the folder `state.path`, in one step."""
    content = {**vars(state), "progress": vars(state.progress), "version": VERSION}
    del content["path"]
    write_torch_file(state.path / STATE_FILE, content)


def read_state(folder: Path) -> State:
    """Read the state in a run's .state folder."""
    path = folder / STATE_FILE
    if not path.is_file():
        raise InputError(f"{folder}: holds no saved state; to start from a checkpoint, use --pretrained_model_path")
    content = dict(read_torch_file(path, "resume state"))
    check_version(path, "resume state", content.pop("version", None), VERSION)
    try:
        return State(**{**content, "path": folder, "progress": Progress(**content["progress"])})
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: is not a resume state of this project") from error
