"""Set part of the training rows aside as the dev set."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import groupby

import numpy as np

from tencentpretrain.tasks import Task
from tencentpretrain.tasks.base import Item

logger = logging.getLogger(__name__)


def hold_out(task: Task, items: list[Item], fraction: float, seed: int) -> dict[str, list[Item]]:
    """Split the items into train and dev, each in its order. If they are too few to spare any, there is no dev."""
    held = _held_numbers(task, items, fraction, seed)
    train, dev = ([item for at, item in enumerate(items) if (at in held) == is_held] for is_held in (False, True))
    if not all(any(item.examples for item in own) for own in (train, dev)):
        logger.warning("There is no --dev_path, and too few rows to hold any out, so the last model is saved")
        return {"train": items}
    logger.info(
        "There is no --dev_path, so %d of the %d training rows are held out; --dev_fraction 0 trains on all",
        len(dev),
        len(items),
    )
    return {"train": train, "dev": dev}


def _held_numbers(task: Task, items: list[Item], fraction: float, seed: int) -> set[int]:
    """Walk through the families by class, and take one whenever dev is owed half its rows."""
    by_family: dict[Hashable, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        by_family[task.family(item.cells)].append(number)
    families, classes = list(by_family.values()), [task.classes(item.cells) for item in items]
    shuffled = [families[at] for at in np.random.default_rng(seed).permutation(len(families))]
    in_training = Counter(one for own in classes for one in own)
    held: set[int] = set()
    owed = 0.0

    def classes_of(family: list[int]) -> tuple[int, ...]:
        return classes[family[0]]

    for _, stratum in groupby(sorted(shuffled, key=classes_of), classes_of):
        owed = min(max(owed, -1), 1)  # Only what rounding left over passes to the next class.
        for family in stratum:
            own = Counter(one for number in family for one in classes[number])
            if any(in_training[one] <= count for one, count in own.items()):  # Every class must be trained on.
                continue
            owed += fraction * len(family)
            if owed >= len(family) / 2:
                owed -= len(family)
                in_training.subtract(own)
                held.update(family)
    return held
