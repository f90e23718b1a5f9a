"""The place of this process among the others of its run."""

import multiprocessing
import os
import threading
from typing import NamedTuple


class Place(NamedTuple):
    """Of one rank in a run."""

    rank: int
    local_rank: int  # Picks its GPU.
    size: int
    address: str  # Where the ranks meet.


def launcher_place() -> Place | None:
    """What torchrun or the deepspeed launcher says, if one of them started this process."""
    try:
        return Place(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    except (KeyError, ValueError):
        return None


def is_spare_rank() -> bool:
    """For commands that need one process, although a launcher starts one per device."""
    return bool((place := launcher_place()) and place.rank)


def exit_with_parent() -> None:
    """For a child of multiprocessing: do not outlive a parent that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
