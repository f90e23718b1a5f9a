"""Run the ordinary commands as the steps of `train`, with the user's flags over the chosen ones."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tencentpretrain.config import groups
from tencentpretrain.config.budget import BudgetConfig
from tencentpretrain.config.options import as_tuple, merged_options, options_of
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.files import ledger

Flags = dict[str, Any]
Result = TypeVar("Result")

_KINDS = {"build_vocab": groups.BUILD_VOCAB, "preprocess": groups.PREPROCESS, "pretrain": groups.PRETRAIN}
_NOT_PASSED_ON = {*options_of(BudgetConfig), "output_model_path", "resume", "overwrite"} - {"config_path"}


class Step(NamedTuple):
    """A command with its flags."""

    command: str
    flags: Flags

    def plus(self, **flags: Any) -> "Step":
        """Return the step with these flags typed last."""
        return Step(self.command, self.flags | flags)

    def run(self, work: Callable[[Settings], Result], in_memory: Mapping[str, Any] | None = None) -> Result:
        """Do `work` with these flags. It may read what earlier steps wrote, but not replace an input of `train`."""
        with ledger.step():
            return work(Settings(_KINDS[self.command], self.flags, in_memory))

    def __str__(self) -> str:
        words = ["tencentpretrain", self.command]
        for name, value in self.flags.items():
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no_{name}")
            elif value is not None:
                words += [f"--{name}", *map(str, as_tuple(value))]
        return shlex.join(words)


def step_of(command: str, settings: Settings, chosen: Flags) -> Step:
    """Make a step of the chosen flags, and of those of the user's that the command has."""
    options = merged_options((*_KINDS[command], ProcessConfig))
    passed = [name for name in options if name in settings and name not in _NOT_PASSED_ON and settings.is_given(name)]
    kept = {name: value for name, value in chosen.items() if name not in passed}
    if command == "pretrain":  # It reads the config file itself.
        passed = list(filter(settings.is_typed, passed))
    else:
        passed = [name for name in passed if name != "seed"]  # That is the seed of training.
    return Step(command, kept | {name: settings[name] for name in passed})
