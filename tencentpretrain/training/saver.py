"""The one way in which the loop saves. Every rank makes each call, and the leader writes."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from tencentpretrain.batch import Terms
from tencentpretrain.checkpoint import save_checkpoint
from tencentpretrain.checkpoint.state import Progress, State, write_state
from tencentpretrain.checkpoint.weights import host_tensors
from tencentpretrain.files import ledger
from tencentpretrain.runtime import distributed
from tencentpretrain.training.job import Job


class Saver:
    """Writes a job's checkpoints and its resume state. `numbered_path` names the checkpoint of a step."""

    def __init__(self, job: Job, numbered_path: Callable[[int], Path | None]) -> None:
        self._job, self._numbered_path = job, numbered_path

    def save_checkpoint(self, path: Path, weights: Mapping[Tensor, Tensor]) -> None:
        """Write weights, as the engine has gathered them."""
        distributed.on_leader(lambda: save_checkpoint(path, self._job.engine.model, self._job.about, weights))

    def save_state(self, progress: Progress, window: Terms, weights: Mapping[Tensor, Tensor]) -> None:
        """Replace the resume state, and remove the checkpoints beyond --keep_checkpoints."""
        job, engine_state = self._job, self._job.engine.state_dict()

        def write() -> None:
            self._remove_old_checkpoints(progress)  # First, so that no saved list forgets a file that still exists.
            named = host_tensors(job.engine.model, weights)
            numbers = {name: term.numbers() for name, term in window.items()}
            run = job.files.folder, progress, job.settings, job.identity, job.about
            write_state(State(*run, named, engine_state, numbers, job.order.state()))

        distributed.on_leader(write)

    def _remove_old_checkpoints(self, progress: Progress) -> None:
        kept = progress.checkpoints[-self._job.keep_checkpoints :]
        for step in set(progress.checkpoints) - set(kept):
            if (path := self._numbered_path(step)) and not ledger.is_input(path):
                path.unlink(missing_ok=True)
        progress.checkpoints = kept
