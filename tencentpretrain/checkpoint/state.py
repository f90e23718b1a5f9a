"""The resume state: everything that a run needs to go on exactly where it stopped."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.shares import FILE_NAMES, Shares, share_files
from tencentpretrain.checkpoint.torch_file import check_version, read_torch_file, write_torch_file
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import remove_abandoned

VERSION = 2
STATE_FILE = "state.pt"  # It names the files of the tensors, and is written last. So one rename replaces the state.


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
    start_outputs: dict[str, list[Any]] = field(default_factory=dict)  # The starting model's, by split, for DPO.


@dataclass(frozen=True)
class State:
    """A run at the moment of a save."""

    path: Path
    progress: Progress
    settings: Mapping[str, Any]
    identity: Mapping[str, Any]
    """What must not change on resuming, by the name that an error gives it."""
    about: CheckpointAbout
    weights: Shares
    """Each tensor once, under the first of its stored names. Those that LoRA freezes stay in the base's file."""
    optimizer: Shares
    """By PARAMETER/KEY."""
    names: Mapping[str, str]
    """For each stored name of a weight, the first name of the same tensor."""
    engine: Mapping[str, Any]
    """Its loss scaler and, under `optimizer`, each parameter's state, with None for the tensors."""
    window: Mapping[str, Any]
    order: Mapping[str, Any] = field(default_factory=dict)
    """A mixture's weights, and where each dataset stood when they began."""

    def weight_outlines(self) -> dict[str, Tensor]:
        """Return the weights without their values. Those that are tied are one object."""
        outlines = {name: self.weights.outline(name) for name in self.weights.entries}
        return {name: outlines[first] for name, first in self.names.items()}

    def optimizer_state(self, parameter: str, allocate: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Read what the optimizer kept of a parameter. `allocate` makes a tensor to fill, given its outline."""
        state = dict(self.engine["optimizer"].get(parameter, {}))
        for key in state:
            if (name := f"{parameter}/{key}") in self.optimizer.entries:
                state[key] = self.optimizer.fill(name, allocate(self.optimizer.outline(name)))
        return state

    def check_files(self) -> None:
        """Refuse the state if any of its files is missing or damaged."""
        for shares in (self.weights, self.optimizer):
            for file in sorted(shares.files):
                shares.open(file)

    def without_tensors(self) -> "State":
        """Return a copy that keeps no file mapped, which would hold its disk space after the next save."""
        nothing = Shares(self.path, {}, {})
        return replace(self, weights=nothing, optimizer=nothing)


def split_tensors(optimizer: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Take the tensors out of an optimizer's state by parameter, and return both as a State holds them."""
    plain, tensors = {parameter: dict(state) for parameter, state in optimizer.items()}, {}
    for parameter, state in plain.items():
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key], tensors[f"{parameter}/{key}"] = None, value
    return plain, tensors


def write_state(state: State) -> None:
    """Replace the state in the folder `state.path`, in one step. Its tensors are there already."""
    indexes = {"weights": state.weights.entries, "optimizer": state.optimizer.entries}
    content = {**vars(state), **indexes, "progress": vars(state.progress), "version": VERSION}
    del content["path"]
    write_torch_file(state.path / STATE_FILE, content)
    remove_shares(state.path, kept=state.weights.files | state.optimizer.files)


def remove_shares(folder: Path, kept: Collection[str] = ()) -> None:
    """Delete the tensors of earlier saves, and of those that were never finished."""
    remove_abandoned(folder, FILE_NAMES.pattern)
    for path in share_files(folder):
        if path.name not in kept:
            path.unlink()


def read_state(folder: Path) -> State:
    """Read the state in a run's .state folder. Its tensors are read when they are asked for."""
    path = folder / STATE_FILE
    if not path.is_file():
        raise InputError(f"{folder}: holds no saved state; to start from a checkpoint, use --pretrained_model_path")
    content = dict(read_torch_file(path, "resume state"))
    check_version(path, "resume state", version := content.pop("version", None), VERSION)
    try:
        tensors = _tensors_of_version_1(folder, content) if version == 1 else _indexed_tensors(folder, content)
        return State(**{**content, **tensors, "path": folder, "progress": Progress(**content["progress"])})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is not a resume state of this project") from error


def _indexed_tensors(folder: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    parts = {part: Shares(folder, content[part], {}) for part in ("weights", "optimizer")}
    for file in parts["weights"].files | parts["optimizer"].files:
        if not FILE_NAMES.fullmatch(file):
            raise ValueError(file)
        ledger.note(folder / file, "input")
    return parts


def _tensors_of_version_1(folder: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """That version has them whole, in the one file. Tied weights share their memory."""
    weights, first_names = content["weights"], dict[int, str]()
    names = {name: first_names.setdefault(tensor.data_ptr(), name) for name, tensor in weights.items()}
    plain, tensors = split_tensors(content["engine"]["optimizer"])
    return {
        "weights": Shares.of_whole(folder, STATE_FILE, {name: weights[name] for name in first_names.values()}),
        "optimizer": Shares.of_whole(folder, STATE_FILE, tensors),
        "names": names,
        "engine": {**content["engine"], "optimizer": plain},
    }
