"""The files of one run: OUT.state/ and OUT.metrics.jsonl."""

import contextlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.checkpoint.shares import share_files
from tencentpretrain.checkpoint.state import STATE_FILE, Progress, State, read_state, remove_shares
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output, discard, remove_abandoned, try_lock, write_atomically
from tencentpretrain.runtime import distributed

logger = logging.getLogger(__name__)


class Saves(NamedTuple):
    """Where a run will save its weights."""

    planned: Sequence[Path]
    are_numbered: bool


class RunFiles(contextlib.ExitStack):
    """Opening only reads; nothing on disk changes until `begin`, and then only by the leader."""

    def __init__(self, output: str, resume: bool, resume_from: str | None, overwrite: bool) -> None:
        super().__init__()
        self.output = Path(output)
        if output.endswith("/") or not self.output.name:
            raise InputError(f"{output}: --output_model_path must name a file, not a folder")
        self.folder, self.metrics_path = self.sibling(".state"), metrics_path(output)
        check_output(self.folder / STATE_FILE, create=False)
        self._overwrite, self._replaceable = overwrite, set[Path]()
        self._earlier_steps: list[int] = []  # Of the checkpoints of a finished run at this path.
        self.state = self._find_state(resume, resume_from, overwrite)
        self._board: Any = None

    @property
    def continues_itself(self) -> bool:
        """Whether the run goes on from the state at its own output path."""
        return self.state is not None and self.state.path.resolve() == self.folder.resolve()

    def sibling(self, suffix: str) -> Path:
        """Return the output path with a suffix added."""
        return self.output.with_name(self.output.name + suffix)

    def numbered(self) -> dict[int, Path]:
        """Return the files named OUT-<step> that exist, whoever wrote them."""
        pattern = re.compile(rf"{re.escape(self.output.name)}-(0|[1-9][0-9]*)")
        matches = (pattern.fullmatch(path.name) for path in self.output.parent.glob("*") if path.is_file())
        return {int(match[1]): self.output.with_name(match[0]) for match in matches if match}

    def may_replace(self, *inputs: str | None) -> None:
        """Allow the run to save over these inputs."""
        self._replaceable.update(Path(name).resolve() for name in inputs if name)

    def begin(self, progress: Progress, tensorboard_dir: str | None, saves: Saves) -> None:
        """Claim the output path, and bring its files to the moment that `progress` describes."""
        if not self.continues_itself:  # A branch has none of its parent's files.
            progress.checkpoints, progress.best_score, progress.stale_validations = [], None, 0
        distributed.on_leader(lambda: self._claim(progress, tensorboard_dir, saves))
        self.state = None  # Unmaps its files.

    def _claim(self, progress: Progress, tensorboard_dir: str | None, saves: Saves) -> None:
        written = [*saves.planned, self.metrics_path, self.folder / STATE_FILE]
        for path in written:
            if path.resolve() not in self._replaceable:
                check_output(path, create=False)
        self.folder.mkdir(parents=True, exist_ok=True)
        if not try_lock(self.enter_context((self.folder / "lock").open("ab"))):
            raise InputError(f"{self.output}: another process is training to this output path")
        # This run may never write those names again.
        remove_abandoned(self.output.parent, rf"{re.escape(self.output.name)}-(\d+|best)")
        if not self._overwrite:
            self._keep_earlier_run(progress, written, saves.are_numbered)
        for path in self._replaceable & {path.resolve() for path in written}:
            ledger.release(path)
        if not self.continues_itself:
            discard(self.folder / STATE_FILE)
            remove_shares(self.folder)
        if self._overwrite and saves.are_numbered and (older := sorted(path.name for path in self.numbered().values())):
            logger.warning("An earlier run's checkpoints stay until this one overwrites them: %s", ", ".join(older))
        with write_atomically(self.metrics_path) as file:
            file.write("".join(progress.rows).encode())
        if tensorboard_dir:
            # Purging hides what a killed run wrote after its last save.
            self._board = self.enter_context(summary_writer()(tensorboard_dir, purge_step=0))
            for line in progress.rows:
                self._chart(line)

    def _keep_earlier_run(self, progress: Progress, written: Sequence[Path], has_numbered: bool) -> None:
        aside, numbered = ledger.aside_of(self.output), self.numbered() if has_numbered else {}
        if not self.continues_itself:
            earlier = [path for step, path in numbered.items() if step in self._earlier_steps]
            if (self.folder / STATE_FILE).exists():
                earlier += share_files(self.folder)
                if has_numbered:
                    earlier.append(self.sibling("-best"))
            for path in dict.fromkeys([*earlier, *written]):  # The state goes last, so a kill forgets nothing.
                if path.is_file():
                    aside.take(path)
        # A signal or an early stop saves at a step that nobody planned.
        ledger.guard((path for step, path in numbered.items() if step not in progress.checkpoints), aside)

    def record(self, progress: Progress, row: Mapping[str, Any]) -> None:
        """Add a row to the metrics."""
        progress.rows.append(json.dumps(row) + "\n")
        distributed.on_leader(lambda: self._append(progress.rows[-1]))

    def _append(self, line: str) -> None:
        try:
            with self.metrics_path.open("a") as file:
                file.write(line)
        except OSError as error:
            raise InputError(f"{self.metrics_path}: cannot be written: {error.strerror}") from error
        self._chart(line)

    def _chart(self, line: str) -> None:
        if self._board is not None:
            row = json.loads(line)
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float) and not name.startswith("support/"):
                    self._board.add_scalar(f"{name}/{row['split']}", value, row["step"])

    def _find_state(self, resume: bool, other: str | None, overwrite: bool) -> State | None:
        has_own = (self.folder / STATE_FILE).exists()
        continues = has_own and (resume or (other and Path(other).resolve() == self.folder.resolve()))
        if continues or (has_own and not overwrite):
            with ledger.own_files():
                own = read_state(self.folder)
            if continues:
                return own
            if not own.progress.finished:
                raise InputError(
                    f"{self.folder}: holds an unfinished run; --resume continues it, --overwrite discards it"
                )
            self._earlier_steps = own.progress.checkpoints
        if resume and not other:
            logger.info("%s: no saved state, so the run starts from the beginning", self.folder)
        if not other:
            return None
        parent = read_state(Path(other))  # A branch must not draw over its parent's curves.
        return replace(parent, settings={**parent.settings, "tensorboard_dir": None})


def metrics_path(output: str) -> Path:
    """Name the metrics file of the run that writes to `output`."""
    return Path(f"{output}.metrics.jsonl")


def summary_writer() -> Any:
    """Import TensorBoard's writer, or name the extra that brings it."""
    return import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard_dir").SummaryWriter
