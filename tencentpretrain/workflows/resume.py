"""What makes two processes, or a process and a saved state, the same run."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig, OptimConfig
from tencentpretrain.config.options import Config, options_of
from tencentpretrain.config.run import PretrainConfig, RunConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tasks import RetrieverConfig
from tencentpretrain.data.order import Order
from tencentpretrain.errors import InputError
from tencentpretrain.runtime import distributed
from tencentpretrain.targets import str2target

logger = logging.getLogger(__name__)

# A resumed run may change these, with a warning.
_SHAPE_THE_RUN = (*(name for name in options_of(OptimConfig) if name != "optimizer"), "precision", "dpo_beta")
_SET_THE_LENGTH = ("total_steps", "epochs_num", "total_tokens")
_BEFORE_THE_FLAG = {"hold_out": "last"}  # What a state that lacks these settings was trained with.
_COUNT_BATCHES = [name for name, option in options_of(PretrainConfig).items() if option.counts_steps]
_SHARED_BY_RANKS = (
    *_SHAPE_THE_RUN,
    *_COUNT_BATCHES,
    "epochs_num",
    "total_tokens",
    "stop_at_step",
    "batch_size",
    "dataset_weights",
    "deepspeed",
    "fsdp",
    "virtual_pipeline_model_parallel_size",
)


class ResumeCheck:
    """Compares a run with its saved state. Creating one rescales the step counts that the run inherits."""

    def __init__(self, settings: Settings, state: State | None) -> None:
        self.settings, self.state = settings, state
        if state is not None:
            unsaid = {name: value for name, value in _BEFORE_THE_FLAG.items() if name not in state.settings}
            settings.add(Source.STORED, unsaid, state.path)
            self.state = dataclasses.replace(state.without_tensors(), identity={**unsaid, **state.identity})
        self._keep_schedule()

    def _keep_schedule(self) -> None:
        """Steps count batches, so a run that is resumed with other accumulation inherits its step counts rescaled."""
        if self.state is None:
            return
        before, now = self.state.settings["accumulation_steps"], self.settings["accumulation_steps"]
        if before == now:
            return
        saved = {name: count for name in _COUNT_BATCHES if (count := self.state.settings.get(name))}
        rescaled = {name: ceil_div(count * now, before) for name, count in saved.items()}
        self.settings.add(Source.DERIVED, rescaled, self.state.path)
        self.state = dataclasses.replace(self.state, settings={**self.state.settings, **rescaled})
        logger.warning("An update was %d steps and is now %d, so the steps are renumbered", before, now)

    def of(self, order: Order, optim: OptimConfig, model: ModelConfig) -> dict[str, Any]:
        """Return what no resumed run may change, besides its data."""
        run = self.settings.build(RunConfig)
        batch = {"global batch (batch_size x accumulation_steps x processes)": order.global_batch}
        if isinstance(run, PretrainConfig) and run.batch_tokens:  # batch_size then only sizes validation.
            batch = {"number of batches in an update": order.global_batch // run.batch_size}
        if any(str2target[name].compares_examples for name in model.target):
            compared = order.global_batch // run.accumulation_steps  # Accumulation adds no negatives.
            hard = run.train_hard_neg if isinstance(run, RetrieverConfig) and run.train_with_neg else 0
            if compared == 1 and not hard:
                raise InputError("with --batch_size 1 an example has no negatives, and nothing would be learnt")
            batch |= {"number of hard negatives": hard, "number of negatives (batch_size x processes)": compared}
        return batch | {"seed": order.seed, "optimizer": optim.optimizer} | model.to_dict()

    def check(
        self, identity: Mapping[str, Any], overruled: Collection[str] = (), unsaid: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse unless this process is in the same run as the other ranks, and as the saved state.

        A change to the settings that another has `overruled` is not worth a warning. `unsaid` has what a state
        was trained with if it is older than a part of the identity.
        """
        flags = {name: self.settings[name] for name in _SHARED_BY_RANKS if name in self.settings}
        saved = {"saved state (the output path must be on a shared disk)": self.state and self.state.progress.updates}
        first, *others = distributed.collect({**identity, **flags, **saved})
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if value != other.get(name):
                    raise InputError(f"ranks 0 and {rank} differ in their {name}: {value} against {other.get(name)}")
        if self.state is None:
            return
        for name, now in identity.items():
            if (before := self.state.identity.get(name, (unsaid or {}).get(name, now))) != now:
                raise InputError(f"{self.state.path}: cannot be resumed with another {name}: was {before}, is {now}")
        inherited = self.state.settings
        for name in (*_SHAPE_THE_RUN, *_SET_THE_LENGTH):
            if name in inherited and name not in overruled and inherited[name] != self.settings[name]:
                before = f"{inherited['total_steps']} steps" if inherited[name] is None else inherited[name]
                logger.warning("%s replaces the saved run's %s", self.settings.describe(name), before)


def inheritable(*configs: Config) -> dict[str, Any]:
    """Return the settings that `--resume` takes over when the command leaves them out."""
    values: dict[str, Any] = {}
    for config in configs:
        options = options_of(type(config))
        values |= {name: value for name, value in config.to_dict().items() if options[name].on_resume == "inherit"}
    return values
