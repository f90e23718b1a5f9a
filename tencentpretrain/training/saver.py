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
Parts = dict[str, Tensors]
"""The weights and, for a state, the optimizer's tensors."""


class Saver:
    """Writes a job's checkpoints and its resume state. `numbered_path` names the checkpoint of a step.

    It copies nothing on the device, where there may be no room: it borrows the engine's tensors, and the next
    optimizer step waits until they are on the host or, if they were there already, on the disk.
    """

    def __init__(self, job: Job, numbered_path: Callable[[int], Path | None]) -> None:
        self._job, self._numbered_path, self._outline = job, numbered_path, Outline.of(job.engine.model, job.about)
        self._names = self._outline.names
        if "base" in job.about:  # The frozen weights are in that file.
            self._names = {name: self._names[name] for name in self._outline.saved}
        self._engine_values: dict[str, Any] = {}
        self._shares: dict[str, Shares] = {}  # Of the state that is being saved. Only the background touches them.

    def __enter__(self) -> None:
        self._background = Background()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A save that has begun is finished, also if the run has failed since. Only a second Ctrl-C leaves it."""
        if kind is KeyboardInterrupt:
            return
        try:
            self.wait()
        except Exception as error:
            if kind is None:
                raise
            logger.warning("The save that had begun failed too: %s", error)
        finally:
            self._background.close()

    def check(self) -> None:
        """Raise if a save has failed."""
        self._background.check()

    def wait(self) -> None:
        """Wait until all is written."""
        self._background.wait()

    def save_checkpoints(self, paths: Sequence[Path]) -> None:
        """Begin to write the weights as they now are."""
        if paths:
            self._submit(paths, None)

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
        rest = self._names, self._engine_values, numbers, job.order.state()

        def write() -> None:
            for step in old_steps:  # First, so that no saved list forgets a file that still exists.
                if (path := self._numbered_path(step)) and not ledger.is_input(path):
                    path.unlink(missing_ok=True)
            write_state(State(*run, self._shares["weights"], self._shares["optimizer"], *rest))

        self._background.submit(lambda: self._on_leader(write))

    def _submit(self, checkpoints: Sequence[Path], optimizer: Tensors | None) -> None:
        weights = {name: tensor for name, tensor in self._job.engine.weights().items() if name in self._names}
        if spoilt := next(filter(None, distributed.collect(first_not_finite(weights))), None):
            raise Diverged(f"{spoilt} is no longer finite")
        parts: Parts = {"weights": weights} if optimizer is None else {"weights": weights, "optimizer": optimizer}
        returned, paths = self._job.engine.lend(), list(checkpoints)

        def write() -> None:
            distributed.together(lambda: _move_to_host(parts), self._background.group)
            if self._job.engine.hardware.device.type != "cpu":
                returned.set()
            if self._job.engine.splits_model:
                self._write_split(paths, parts, returned)
            else:
                self._write_whole(paths, parts)

        self._background.submit(write, returned)

    def _write_whole(self, paths: Sequence[Path], parts: Parts) -> None:
        """The leader has all the weights."""
        if "optimizer" in parts:
            self._shares = self._write_shares(parts)
        self._on_leader(lambda: self._write_checkpoints(paths, parts["weights"]))

    def _write_split(self, paths: Sequence[Path], parts: Parts, returned: threading.Event) -> None:
        """The leader joins the checkpoints from the ranks' files."""
        shares = self._write_shares(parts)
        returned.set()

        def join(weights: Shares) -> None:
            self._write_checkpoints(paths, weights.spool(self._outline.saved_weights))
            weights.opened.clear()
            if "optimizer" not in parts:
                for file in weights.files:
                    (weights.folder / file).unlink()

        if "optimizer" in parts:
            self._shares = shares
        if paths:
            self._on_leader(lambda: join(shares["weights"]))

    def _write_shares(self, parts: Parts) -> dict[str, Shares]:
        folder, group = self._job.files.folder, self._background.group
        return {part: Shares.write(folder, part, tensors, group) for part, tensors in parts.items()}

    def _write_checkpoints(self, paths: Sequence[Path], weights: Tensors) -> None:
        for path in paths:
            self._outline.write(path, weights)
            logger.info("Saved %s", path)

    def _on_leader(self, work: Callable[[], None]) -> None:
        distributed.on_leader(work, self._background.group)


def _move_to_host(parts: Parts) -> None:
    for part, tensors in parts.items():
        parts[part] = {name: tensor.detach().to("cpu") for name, tensor in tensors.items()}
