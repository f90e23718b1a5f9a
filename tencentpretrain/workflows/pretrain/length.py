"""How long a run is: in steps, in epochs or in tokens."""

import dataclasses
import functools
import math
from typing import NamedTuple

from tencentpretrain.checkpoint.state import Progress, State
from tencentpretrain.config.run import PretrainConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.mixture import MixedOrder
from tencentpretrain.data.order import Order
from tencentpretrain.errors import InputError
from tencentpretrain.training.feed import deal_tokens

_MEASURES = ("total_steps", "epochs_num", "total_tokens")  # Within one file, the first wins.
_SAMPLED_TEXTS, _SAMPLED_MEDIA = 4096, 256


class Amount(NamedTuple):
    """An amount of data."""

    examples: float
    tokens: float


class RunLength:
    """Settles `config.total_steps`, and estimates how much data that is. `order` is that of a new run."""

    def __init__(
        self, settings: Settings, config: PretrainConfig, loader: DataLoader, order: Order, state: State | None
    ) -> None:
        self.config, self._loader, self._order = config, loader, order
        progress = state.progress if state else Progress()
        self._updates_done = progress.updates
        examples = progress.examples if config.batch_tokens else progress.updates * order.global_batch
        self.done = Amount(examples, progress.tokens)
        measure = _choose_measure(settings, state)
        self.overruled = [name for name in _MEASURES if name != measure]
        settings.mark_needless(self.overruled, f"{measure} sets the length")
        if measure == "total_steps":
            steps = config.total_steps
        elif state and state.settings.get(measure) == settings[measure]:
            # The estimate is made once, so that the schedule stays as it began.
            steps = _saved_steps(state, config)
        else:
            steps = self._steps_for(measure, settings[measure])
        self.config = dataclasses.replace(
            config,
            total_steps=steps,
            epochs_num=config.epochs_num if measure == "epochs_num" else None,
            total_tokens=config.total_tokens if measure == "total_tokens" else None,
        )

    @property
    def examples_per_epoch(self) -> int:
        """Count the examples of all datasets that are drawn from."""
        if not isinstance(self._order, MixedOrder):
            return len(self._loader)
        return sum(size for size, weight in zip(self._order.sizes, self._order.weights, strict=True) if weight)

    @property
    def examples_per_update(self) -> float:
        """Under --batch_tokens this is an estimate."""
        return self._sampled_update.examples if self.config.batch_tokens else self._order.global_batch

    @property
    def tokens_per_update(self) -> float:
        """This is an estimate, unless all examples are equally long."""
        return self._sampled_update.tokens

    @property
    def examples_in_all(self) -> int:
        """How many examples the run will have drawn at its end."""
        return round(self.done.examples + self._updates_left * self.examples_per_update)

    @property
    def tokens_in_all(self) -> int:
        """About how many tokens it will have trained on."""
        return round(self.done.tokens + self._updates_left * self.tokens_per_update)

    @property
    def _updates_left(self) -> float:
        return max(0, self.config.total_steps / self.config.accumulation_steps - self._updates_done)

    @functools.cached_property
    def _sampled_update(self) -> Amount:
        loader, order, budget = self._loader, self._order, self.config.batch_tokens
        wanted = min(len(loader), _SAMPLED_MEDIA if loader.reads_media else _SAMPLED_TEXTS)
        draws, batches = order.between(0, wanted), wanted / self.config.batch_size
        if budget:
            draws, batches, filled = [], 0, deal_tokens(order, loader, budget, 0)
            while len(draws) < wanted:
                draws += next(filled)
                batches += 1
        updates = batches / (order.global_batch // self.config.batch_size)
        return Amount(len(draws) / updates, sum(loader.tokens_of(draw, order.seed) for draw in draws) / updates)

    def _steps_for(self, measure: str, wanted: float) -> int:
        """Round up to whole updates, so that the run can be resumed on any number of processes."""
        if not wanted:
            raise InputError(f"{measure} must be above 0")
        if measure == "epochs_num":
            left = (wanted * self.examples_per_epoch - self.done.examples) / self.examples_per_update
        else:
            left = (wanted - self.done.tokens) / self.tokens_per_update
        updates = self._updates_done + max(0, math.ceil(round(left, 6)))
        return max(1, updates) * self.config.accumulation_steps


def _choose_measure(settings: Settings, state: State | None) -> str:
    """Return the setting that gives the length: the one from the strongest source."""
    given = [name for name in _MEASURES if settings.is_given(name) and settings[name] is not None]
    if len(typed := list(filter(settings.is_typed, given))) > 1:
        raise InputError(f"{' and '.join(map(settings.describe, typed))} each set the run's length; give one")
    if given:
        return max(given, key=settings.source_of)
    saved = state.settings if state else {}
    return next((name for name in _MEASURES[1:] if saved.get(name) and settings[name]), "total_steps")


def _saved_steps(state: State, config: PretrainConfig) -> int:
    updates = state.settings["total_steps"] // state.settings["accumulation_steps"]
    return updates * config.accumulation_steps
