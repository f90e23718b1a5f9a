"""Prepare the batches of coming updates in other processes. They are the same batches, whoever makes them."""

import itertools
import logging
import sys
from collections.abc import Callable, Generator, Iterator

import torch

from tencentpretrain.batch import Batch
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.workers import WorkerDied, map_in_order
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.place import usable_cores
from tencentpretrain.training.feed import Deal

logger = logging.getLogger(__name__)

_MOST_MEDIA_WORKERS, _MOST_TEXT_WORKERS = 8, 3


def workers_for(asked: int | None, loader: DataLoader, device: torch.device) -> int:
    """Return the number of loader workers: the one asked for, or what the spare cores allow."""
    if sys.platform != "linux":  # Elsewhere a worker is spawned, and could not inherit the mapped dataset.
        if asked:
            logger.info("--loader_workers is needless: workers run on Linux only")
        return 0
    if asked is not None:
        return asked
    cores = usable_cores() // min(distributed.size(), max(1, torch.cuda.device_count()))
    if device.type == "cpu":  # Training has a use for every core, so few are lent.
        return cores // 8 if loader.reads_media else 0
    return max(0, min(cores - 2, _MOST_MEDIA_WORKERS if loader.reads_media else _MOST_TEXT_WORKERS))


def prefetch(
    make: Callable[[Deal], list[Batch]], deals: Iterator[Deal], workers: int
) -> Generator[tuple[Deal, list[Batch]], None, None]:
    """Yield each deal with its batches. If a worker dies, warn and go on without workers."""

    def make_in_worker(deal: Deal) -> list[Batch]:
        torch.set_num_threads(1)  # The parent's threads do not survive the fork.
        return make(deal)

    if workers:
        deals, ahead = itertools.tee(deals)
        try:
            for _, batches in map_in_order(make_in_worker, ahead, workers):
                yield next(deals), batches
        except WorkerDied:  # A scheduler's SIGTERM reaches the workers too, and the run must still save.
            logger.warning("A loader worker ended, so this process now prepares its own batches")
        del ahead  # It would keep every later deal.
    yield from ((deal, make(deal)) for deal in deals)
