"""The files of one run: OUT.state/ and OUT.metrics.jsonl."""

import contextlib
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.state import STATE_FILE, VERSION, Progress, State, read_state
from tencentpretrain.checkpoint.torch_file import write_torch_file
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.atomic import check_output, remove_abandoned, try_lock, write_atomically
from tencentpretrain.runtime import distributed

logger = logging.getLogger(__name__)


class RunFiles(contextlib.ExitStack):
    """Opening only reads; nothing on disk changes until `begin`, and then only by the leader."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.output = Path(settings["output_model_path"])
        if settings["output_model_path"].endswith("/") or not self.output.name:
            raise InputError(f"{settings['output_model_path']}: --output_model_path must name a file, not a folder")
        self.folder, self.metrics_path = self.sibling(".state"), self.sibling(".metrics.jsonl")
        check_output(self.folder / STATE_FILE, create=False)
        self.state = self._find_state(settings)
        self._settings = settings
        self._board: Any = None
        if folder := settings["tensorboard_dir"]:
            check_output(Path(folder, "events"), create=False)
            _summary_writer()  # A missing extra should show before the long work.

    def sibling(self, suffix: str) -> Path:
        return self.output.with_name(self.output.name + suffix)

    def begin(self, progress: Progress) -> None:
        """Claim the output path, and bring its files to the moment that `progress` describes."""
        is_new = self.state is None or self.state.path.resolve() != self.folder.resolve()
        if is_new:  # A branch has none of its parent's files.
            progress.checkpoints, progress.best_score, progress.stale_validations = [], None, 0
        distributed.on_leader(lambda: self._claim(progress, is_new))
        self.state = None  # Unmaps the file.

    def _claim(self, progress: Progress, is_new: bool) -> None:
        check_output(self.folder / STATE_FILE)
        if not try_lock(self.enter_context((self.folder / "lock").open("ab"))):
            raise InputError(f"{self.output}: another process is training to this output path")
        pattern = re.compile(rf"{re.escape(self.output.name)}-(\d+|best)")
        remove_abandoned(self.output.parent, pattern.pattern)  # This run may never write those names again.
        if is_new:
            (self.folder / STATE_FILE).unlink(missing_ok=True)
            if older := sorted(path.name for path in self.output.parent.iterdir() if pattern.fullmatch(path.name)):
                logger.warning("An earlier run's checkpoints stay until this one overwrites them: %s", ", ".join(older))
        with write_atomically(self.metrics_path) as file:
            file.write("".join(progress.rows).encode())
        if folder := self._settings["tensorboard_dir"]:  # A resumed run may have inherited it by now.
            # Purging hides what a killed run wrote after its last save.
            self._board = self.enter_context(_summary_writer()(folder, purge_step=0))
            for line in progress.rows:
                self._chart(line)

    def record(self, progress: Progress, row: Mapping[str, Any]) -> None:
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
                if name != "step" and isinstance(value, int | float):
                    self._board.add_scalar(f"{name}/{row['split']}", value, row["step"])

    def save(self, state: State) -> None:
        content = {**vars(state), "progress": vars(state.progress), "version": VERSION}
        del content["path"]
        write_torch_file(self.folder / STATE_FILE, content)

    def _find_state(self, settings: Settings) -> State | None:
        has_own, other = (self.folder / STATE_FILE).exists(), settings["resume_from_checkpoint"]
        if has_own and (settings["resume"] or (other and Path(other).resolve() == self.folder.resolve())):
            settings.mark_needless(
                ["resume_from_checkpoint"] * settings["resume"], "this output path has its own state"
            )
            return read_state(self.folder)
        if has_own and not settings["overwrite"] and not read_state(self.folder).progress.finished:
            raise InputError(f"{self.folder}: holds an unfinished run; --resume continues it, --overwrite discards it")
        if settings["resume"] and not other:
            logger.info("%s: no saved state, so the run starts from the beginning", self.folder)
        if not other:
            return None
        parent = read_state(Path(other))  # A branch must not draw over its parent's curves.
        return replace(parent, settings={**parent.settings, "tensorboard_dir": None})


def _summary_writer() -> Any:
    return import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard_dir").SummaryWriter
