"""The place of this process among the others of its run."""

import multiprocessing
import os
import threading
from typing import NamedTuple


class Place(NamedTuple):
    """Where one rank stands in its run."""

    rank: int
    local_rank: int  # Picks its GPU.
    size: int
    address: str  # Where the ranks meet.


def launcher_place() -> Place | None:
    """Return what torchrun or the deepspeed launcher says, if one of them started this process."""
    try:
        return Place(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    except (KeyError, ValueError):
        return None


def usable_cores() -> int:
    """Count the cores that this process may run on, which under a scheduler are not all of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent() -> None:
    """Make a child of multiprocessing end when its parent is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
