"""Learn how long a run will take from a rehearsal of its first updates."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tencentpretrain.runtime.logs import quiet


class Pace(NamedTuple):
    """How long a run takes."""

    update_seconds: float
    other_seconds: float
    """For starting it and saving it once."""


def pace_of(rehearsal: Callable[[], Path]) -> Pace:
    """Time a run that reports every update, and returns the path of its metrics."""
    started = time.perf_counter()
    with quiet():
        metrics = rehearsal()
    wall_seconds = time.perf_counter() - started
    totals = [json.loads(line)["seconds"] for line in metrics.read_text().splitlines()]
    settled = np.diff(totals)[len(totals) // 4 :]  # The first ones also fill caches.
    return Pace(statistics.median(settled.tolist()), wall_seconds - totals[-1])
