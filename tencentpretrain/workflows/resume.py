"""What makes two processes, or a process and a saved state, the same run."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig, OptimConfig
from tencentpretrain.config.options import Config, options_of
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.data.order import Order
from tencentpretrain.errors import InputError
from tencentpretrain.runtime import distributed
from tencentpretrain.targets import str2target

logger = logging.getLogger(__name__)

# A resumed run may change these, with a warning.
_SHAPE_THE_RUN = (*(name for name in options_of(OptimConfig) if name != "optimizer"), "precision")
_SET_THE_LENGTH = ("total_steps", "epochs_num")
_COUNT_BATCHES = ("total_steps", "report_steps", "save_checkpoint_steps", "eval_steps")
_SHARED_BY_RANKS = (*_SHAPE_THE_RUN, *_COUNT_BATCHES, "epochs_num", "stop_at_step", "batch_size", "deepspeed")


class ResumeCheck:
    """Make it once the batch is settled, and before the run's configs: it may rescale the inherited step counts."""

    def __init__(self, settings: Settings, state: State | None) -> None:
        # Without its tensors, which would keep the replaced file mapped for the whole run.
        self.settings, self.state = settings, state and dataclasses.replace(state, weights={}, engine={})
        self._keep_schedule()

    def _keep_schedule(self) -> None:
        """Steps count batches, so a run that is resumed with other accumulation inherits its step counts rescaled."""
        if self.state is None:
            return
        before, now = self.state.settings["accumulation_steps"], self.settings["accumulation_steps"]
        if before == now:
            return
        saved = {name: count for name in _COUNT_BATCHES if (count := self.state.settings.get(name))}
        rescaled = {name: -(-count * now // before) for name, count in saved.items()}
        self.settings.add(Source.DERIVED, rescaled, self.state.path)
        self.state = dataclasses.replace(self.state, settings={**self.state.settings, **rescaled})
        logger.warning("An update was %d steps and is now %d, so the steps are renumbered", before, now)

    def of(self, order: Order, optim: OptimConfig, model: ModelConfig) -> dict[str, Any]:
        """What no resumed run may change, besides its data."""
        batch = {"global batch (batch_size x accumulation_steps x processes)": order.global_batch}
        has_budget = "batch_tokens" in self.settings
        if has_budget and self.settings["batch_tokens"]:  # batch_size then only sizes validation.
            batch = {"number of batches in an update": order.global_batch // self.settings["batch_size"]}
        if any(str2target[name].compares_examples for name in model.target):  # Accumulation adds no negatives.
            hard = (
                self.settings["train_hard_neg"] * self.settings["train_with_neg"]
                if "train_hard_neg" in self.settings
                else 0
            )
            if order.global_batch == self.settings["accumulation_steps"] and not hard:
                raise InputError("with --batch_size 1 an example has no negatives, and nothing would be learnt")
            batch["number of hard negatives"] = hard
            batch["number of negatives (batch_size x processes)"] = (
                order.global_batch // self.settings["accumulation_steps"]
            )
        return batch | {"seed": order.seed, "optimizer": optim.optimizer} | model.to_dict()

    def check(self, identity: Mapping[str, Any]) -> None:
        """This process must be in the same run as the other ranks, and as the saved state."""
        flags = {name: self.settings[name] for name in _SHARED_BY_RANKS if name in self.settings}
        saved = {"saved state (the output path must be on a shared disk)": self.state and self.state.progress.updates}
        first, *others = distributed.collect({**identity, **flags, **saved})
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other.get(name)):
                raise InputError(f"ranks 0 and {rank} differ in their {name}: {first[name]} against {other.get(name)}")
        if self.state is None:
            return
        for name, now in identity.items():
            if (before := self.state.identity.get(name, now)) != now:
                raise InputError(f"{self.state.path}: cannot be resumed with another {name}: was {before}, is {now}")
        for name in (*_SHAPE_THE_RUN, *_SET_THE_LENGTH):
            if name in self.state.settings and self.state.settings[name] != self.settings[name]:
                logger.warning(
                    "%s replaces the saved run's %s", self.settings.describe(name), self.state.settings[name]
                )


def inheritable(*configs: Config) -> dict[str, Any]:
    """The settings that `--resume` takes over when the command leaves them out."""
    values: dict[str, Any] = {}
    for config in configs:
        options = options_of(type(config))
        values |= {name: value for name, value in config.to_dict().items() if options[name].on_resume == "inherit"}
    return values
