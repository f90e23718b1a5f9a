"""Which datasets a run names, and how much of each it draws."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.checkpoint.state import State
from tencentpretrain.config.run import PretrainConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.megatron import find_pair
from tencentpretrain.data.mixture import MixedOrder, whole_weights
from tencentpretrain.data.order import Order
from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

_MANY_EPOCHS = 10


class Share(NamedTuple):
    """What a whole run draws from one dataset."""

    path: str
    percentage: str
    epochs: float

    def __str__(self) -> str:
        return f"{self.path}: {self.percentage} of the examples, {self.epochs:.2f} epochs"


def settle_weights(settings: Settings) -> None:
    """Take the weights out of Megatron's `--data-path 0.7 a 0.3 b`, and check that each dataset has one."""
    if any(map(_is_weight, settings["dataset_path"])):
        _separate_weights(settings)
    paths, weights = settings["dataset_path"], settings["dataset_weights"]
    if not paths:
        raise InputError("dataset_path names no dataset")
    if weights and len(weights) != len(paths):
        raise InputError(f"{settings.describe('dataset_weights')} must give one weight to each of: {' '.join(paths)}")
    if weights and not any(weights):
        raise InputError(f"{' '.join(paths)}: every weight is zero, so there is nothing to train on")
    if len(paths) == 1:
        settings.mark_needless(["dataset_weights"], "there is one dataset")
    elif settings["titles_data_path"]:
        raise InputError("--titles_data_path serves one dataset; with several, give each _text_ pair a _title_ twin")


def _separate_weights(settings: Settings) -> None:
    words, source, given = (
        settings["dataset_path"],
        settings.source_of("dataset_path"),
        settings.describe("dataset_path"),
    )
    weights, paths = words[::2], words[1::2]
    if len(weights) != len(paths) or not all(map(_is_weight, weights)) or any(map(_is_weight, paths)):
        raise InputError(f"{given}: must be existing datasets, with a weight before each of them or before none")
    if settings["dataset_weights"] and settings.source_of("dataset_weights") is source:
        raise InputError(f"{given} and {settings.describe('dataset_weights')} both give weights; drop one")
    settings.add(source, {"dataset_path": paths, "dataset_weights": list(map(float, weights))}, given)


def _is_weight(word: str) -> bool:
    """A shard may be named by its number."""
    try:
        float(word)
    except ValueError:
        return False
    return not Path(word).exists() and not find_pair(word)


def choose_order(loader: DataLoader, config: PretrainConfig, global_batch: int) -> Order:
    """Return the order of a new run. Without weights, each dataset's weight is its size."""
    if not loader.sources:
        return Order(len(loader), global_batch, config.seed)
    sizes = list(map(len, loader.sources.values()))
    weights = whole_weights(config.dataset_weights) if config.dataset_weights else sizes
    for path, size, weight in zip(config.dataset_path, sizes, weights, strict=True):
        if weight and not size:
            raise InputError(f"{path}: has a weight, but no example to train on")
    return MixedOrder(len(loader), global_batch, config.seed, sizes=sizes, weights=weights, taken=[0] * len(sizes))


def resume_order(order: Order, state: State, position: int) -> Order:
    """Return the order that goes on from a saved run, perhaps under new weights."""
    if not isinstance(order, MixedOrder):
        return order
    if (before := state.order["weights"]) != order.weights:
        message = "The datasets' shares were %s and are now %s; each goes on from where it stood"
        logger.warning(message, " ".join(_percentages(before)), " ".join(_percentages(order.weights)))
    return order.resumed(state.order, position)


def shares_of(order: Order, paths: Sequence[str], examples_num: int) -> list[Share]:
    """Return each dataset's share, and how often the run will have seen it after this many examples."""
    if not isinstance(order, MixedOrder):
        return [Share(paths[0], "100%", examples_num / order.examples_num)]
    rows = zip(paths, _percentages(order.weights), order.taken_before(examples_num), order.sizes, strict=True)
    return [Share(path, percentage, taken / max(1, size)) for path, percentage, taken, size in rows]


def warn_of_repeats(shares: Sequence[Share]) -> None:
    """Warn of the dataset that is seen most often, if that is very often."""
    most = max(shares, key=lambda share: share.epochs)
    if round(most.epochs) > _MANY_EPOCHS:  # Whole updates take --epochs_num 10 a little past it.
        logger.warning(
            "%s: the run will see it for %.1f epochs, and past %d a model may learn it by heart; "
            "watch a validation loss, or shorten the run with --epochs_num",
            most.path,
            most.epochs,
            _MANY_EPOCHS,
        )


def _percentages(weights: Sequence[int]) -> list[str]:
    total = sum(weights)
    return [f"{100 * weight / total:.3g}%" for weight in weights]
