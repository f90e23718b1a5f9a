"""The one way in which the loop saves: in the background, while training goes on. Every rank makes each call."""

import copy
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tencentpretrain.batch import Terms
from tencentpretrain.checkpoint.shares import Shares
from tencentpretrain.checkpoint.state import Progress, State, split_tensors, write_state
from tencentpretrain.checkpoint.weights import Outline, first_not_finite
from tencentpretrain.errors import Diverged
from tencentpretrain.files import ledger
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.background import Background
from tencentpretrain.training.job import Job

logger = logging.getLogger(__name__)

Tensors = Mapping[str, Tensor]


class Saver:
    """Writes a job's checkpoints and its resume state. `numbered_path` names the checkpoint of a step.

    It copies nothing on the device, where there may be no room: it borrows the engine's tensors, and the next
    optimizer step waits until they are on the host or, if they were there already, on the disk.
    """

    def __init__(self, job: Job, numbered_path: Callable[[int], Path | None]) -> None:
        self._job, self._numbered_path, self._outline = job, numbered_path, Outline.of(job.engine.model, job.about)
        self._engine_values: dict[str, Any] = {}
        self._shares: dict[str, Shares] = {}  # Of the state that is being saved. Only the background touches them.

    def __enter__(self) -> None:
        self._background = Background()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A save that has begun is finished, also if the run has failed since. Only a second Ctrl-C leaves it."""
        if kind is not KeyboardInterrupt:
            self.wait()
            self._background.close()

    def check(self) -> None:
        """Raise if a save has failed."""
        self._background.check()

    def wait(self) -> None:
        """Wait until all is written."""
        self._background.wait()

    def save_checkpoint(self, path: Path) -> None:
        """Begin to write the weights as they now are."""
        self._submit([path], None)

    def begin_state(self, checkpoints: Sequence[Path]) -> None:
        """Begin to write the tensors of a new state, and the weights to these paths too."""
        values = self._job.engine.state_dict()
        plain, tensors = split_tensors(values["optimizer"])
        plain = {name: state for own in distributed.collect(plain) for name, state in own.items()}
        self._engine_values = values | {"optimizer": plain}
        self._submit(checkpoints, tensors)

    def finish_state(self, progress: Progress, window: Terms) -> None:
        """Have the new state replace the old once it is whole, and remove the checkpoints beyond --keep_checkpoints."""
        job, kept = self._job, progress.checkpoints[-self._job.keep_checkpoints :]
        old_steps, progress.checkpoints = set(progress.checkpoints) - set(kept), kept
        numbers = {name: term.numbers() for name, term in window.items()}
        run = job.files.folder, copy.deepcopy(progress), job.settings, job.identity, job.about
        rest = self._outline.names, self._engine_values, numbers, job.order.state()

        def write() -> None:
            for step in old_steps:  # First, so that no saved list forgets a file that still exists.
                if (path := self._numbered_path(step)) and not ledger.is_input(path):
                    path.unlink(missing_ok=True)
            write_state(State(*run, self._shares["weights"], self._shares["optimizer"], *rest))

        self._background.submit(lambda: self._on_leader(write))

    def _submit(self, checkpoints: Sequence[Path], optimizer: Tensors | None) -> None:
        weights = self._job.engine.weights()
        if spoilt := next(filter(None, distributed.collect(first_not_finite(weights))), None):
            raise Diverged(f"{spoilt} is no longer finite")
        returned = self._job.engine.lend()
        self._background.submit(lambda: self._write(checkpoints, weights, optimizer, returned), returned)

    def _write(
        self, checkpoints: Sequence[Path], weights: Tensors, optimizer: Tensors | None, returned: threading.Event
    ) -> None:
        engine, is_state = self._job.engine, optimizer is not None
        parts = {"weights": _on_host(weights), "optimizer": _on_host(optimizer or {})}
        if engine.hardware.device.type != "cpu":
            returned.set()
        if is_state:
            self._shares = {part: self._write_shares(part, tensors) for part, tensors in parts.items()}
            shares = self._shares["weights"]
        elif engine.splits_model:
            shares = self._write_shares("weights", parts["weights"])
        if not engine.splits_model:
            self._on_leader(lambda: self._write_checkpoints(checkpoints, parts["weights"], is_state))
            return
        returned.set()
        if checkpoints:
            self._on_leader(lambda: self._join_checkpoints(checkpoints, shares, is_state))

    def _write_shares(self, part: str, tensors: Tensors) -> Shares:
        return Shares.write(self._job.files.folder, part, tensors, self._background.group)

    def _join_checkpoints(self, paths: Sequence[Path], shares: Shares, is_state: bool) -> None:
        self._write_checkpoints(paths, shares.spool(self._outline.saved_weights), is_state)
        shares.opened.clear()
        if not is_state:
            for file in shares.files:
                (shares.folder / file).unlink()

    def _write_checkpoints(self, paths: Sequence[Path], weights: Tensors, announces: bool) -> None:
        for path in paths:
            self._outline.write(path, weights)
            if announces:
                logger.info("Saved %s", path)

    def _on_leader(self, work: Callable[[], None]) -> None:
        distributed.on_leader(work, self._background.group)


def _on_host(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu") for name, tensor in tensors.items()}
