"""Train on pairs for a given time, by way of `finetune retriever`."""

import logging
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tencentpretrain.adapting.pseudo_queries import Pieces, training_pairs
from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.source import Records, name_in_memory
from tencentpretrain.files import ledger
from tencentpretrain.training.pace import pace_of
from tencentpretrain.workflows.finetune import finetune

logger = logging.getLogger(__name__)

_REHEARSED_STEPS = 6
_FEWEST_STEPS = 10
_LEAST_QUERIES_PER_PAIR = 6  # What a pair costs: it has three sentences, and a backward pass.
_MOST_PAIRS_PER_PASSAGE = 10
_MOST_PAIRS = 1_000_000  # They are held in memory.
_RECIPE = {"epochs_num": 1, "adam_bias_correction": True, "weight_decay": 0.0}


class Tuning:
    """Runs with these `flags` in a folder that is thrown away."""

    def __init__(self, flags: dict[str, Any], passages: Sequence[Pieces], rng: random.Random, folder: Path) -> None:
        self._passages, self._rng, self._folder = passages, rng, folder
        self._usable = sum(one.makes_pairs for one in passages)
        # In a larger batch a passage would be its own negative.
        self._batch_size = max(2, min(flags["batch_size"], self._usable // 4))
        self._flags = _RECIPE | flags | {"batch_size": self._batch_size}

    def run_until(self, deadline: float, seconds_per_query: float) -> Path | None:
        """Return the tuned checkpoint, unless there is too little time or text."""
        if self._usable < 2:
            logger.warning("The passages are too short to make training pairs of")
            return None
        steps = self._steps_until(deadline, seconds_per_query)
        if steps < _FEWEST_STEPS:
            logger.warning("The budget leaves no time to train, so only the last layer is fitted")
            return None
        enough = ceil_div(min(_MOST_PAIRS, _MOST_PAIRS_PER_PASSAGE * self._usable), self._batch_size)
        if steps > enough:
            logger.info("The corpus is used up after %d steps, so the run ends before its budget", enough)
        steps = min(steps, enough)
        logger.info("Training for %d steps of %d pairs", steps, self._batch_size)
        self._run("tuned", steps, report_steps=ceil_div(steps, 10))
        return self._folder / "tuned"

    def _steps_until(self, deadline: float, seconds_per_query: float) -> int:
        """A rehearsal tells how many fit, unless it would itself use the time up."""
        fewest_pairs = (_REHEARSED_STEPS + _FEWEST_STEPS) * self._batch_size
        if time.monotonic() + fewest_pairs * _LEAST_QUERIES_PER_PAIR * seconds_per_query > deadline:
            return 0
        pace = pace_of(lambda: self._run("rehearsal", _REHEARSED_STEPS, report_steps=1))
        return int((deadline - time.monotonic() - pace.other_seconds) / pace.update_seconds)

    def _run(self, name: str, steps: int, report_steps: int) -> Path:
        pairs = training_pairs(self._passages, steps * self._batch_size, self._rng)
        table = name_in_memory("pairs")
        flags = {"train_path": table, "output_model_path": self._folder / name, "report_steps": report_steps}
        settings = Settings(
            groups.TUNE_RETRIEVER, self._flags | flags | {"remove_state": True}, {table: Records(table, pairs)}
        )
        with ledger.step():
            return finetune("retriever", settings)
