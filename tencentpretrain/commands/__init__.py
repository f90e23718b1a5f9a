"""Every command, declared once. Each imports its work only when it runs, which keeps `--help` instant."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.commands import convert, generate, inspect, predict, retrieve, tasks, train  # noqa: F401
from tencentpretrain.commands.table import COMMANDS, Command
from tencentpretrain.config.inactive import InactiveEngineConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output
from tencentpretrain.runtime.logs import logging_to
from tencentpretrain.runtime.place import launcher_place
from tencentpretrain.runtime.plugins import import_plugins

__all__ = ["COMMANDS", "Command", "execute"]

# The original has twins of some scripts for DeepSpeed.
for _name in ("finetune classifier", "finetune classifier_mt"):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name} --deepspeed.", group="Twins", implied={"deepspeed": True}
    )
for _name in ("infer classifier", "infer classifier_mt", "generate_lm", "generate_seq2seq"):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name}.", group="Twins", kinds=(*COMMANDS[_name].kinds, InactiveEngineConfig)
    )


def execute(command: Command, typed: Mapping[str, Any], in_memory: Mapping[str, Any] | None = None) -> Any:
    """Run a command with these flags or keywords, and return the result of its work."""
    process = ProcessConfig(**{name: typed[name] for name in options_of(ProcessConfig) if name in typed})
    rank = place.rank if (place := launcher_place()) else 0
    with ledger.keeping(ledger.Ledger()), logging_to(process, rank):
        import_plugins(process.plugins)
        settings = Settings(command.kinds, {**command.implied, **typed}, in_memory)
        if command.leader_only and rank > 0:
            return None
        _check_paths(settings)
        return command.work(settings)


def _check_paths(settings: Settings) -> None:
    """Fail before the work if an output cannot or must not be written, and guard earlier results."""
    for name in settings.named_inputs():
        ledger.note(name, "input")
    files = [Path(name).resolve() for name, kind in settings.named_outputs() if kind == "file"]
    for name, kind in settings.named_outputs():
        path = Path(name)
        if files.count(path.resolve()) > 1 and not path.is_char_device():
            raise InputError(f"{name}: is named for two outputs, and one would replace the other")
        if kind in ("file", "result"):
            check_output(path, create=False)
        if kind in ("result", "folder") and not settings["overwrite"]:
            ledger.guard([path, *path.glob("*"), *path.glob("*/*")], ledger.Aside(path))
