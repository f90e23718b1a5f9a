"""The plan of a `train` run, as it is printed and as `--resume` finds it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.checkpoint.torch_file import check_version
from tencentpretrain.config.budget import parse_budget
from tencentpretrain.config.options import as_tuple, options_of
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.json_text import read_object

VERSION = 1
DECIDING = ("budget", "kind", "depth", "vocab_size", "corpus_path")
"""A resumed run may repeat these flags or leave them out, but not change them."""


@dataclass(frozen=True)
class Plan:
    """What was asked for, and the flags of `pretrain` that were chosen for it."""

    asked: Flags
    flags: Flags
    lines: list[str]

    def write(self, path: Path) -> None:
        """Save the plan as JSON."""
        with write_atomically(path) as file:
            file.write(json.dumps({"version": VERSION, **asdict(self)}, indent=2).encode())

    @classmethod
    def read(cls, path: Path) -> "Plan":
        """Read what `write` saved."""
        content = read_object(path)
        check_version(path, "plan", content.get("version"), VERSION)
        asked, flags, lines = (content.get(name) for name in ("asked", "flags", "lines"))
        if not (isinstance(asked, dict) and isinstance(flags, dict) and isinstance(lines, list)):
            raise InputError(f"{path}: is not a plan of this project")
        storable = {name: value for name, value in flags.items() if name not in options_of(ProcessConfig)}
        return cls(asked, storable, list(map(str, lines)))  # No file may name a plugin.

    def check_resumable(self, settings: Settings, path: Path) -> None:
        """Refuse flags that would have led to another plan."""
        for name in filter(settings.is_typed, DECIDING):
            saved = settings.options[name].check(self.asked.get(name))
            if saved is None:  # It was left to the rule.
                saved = self.flags.get("layers_num") if name == "depth" else None
            if saved is None or _meaning(name, settings[name]) != _meaning(name, saved):
                was = "none" if saved is None else " ".join(map(str, as_tuple(saved)))
                raise InputError(
                    f"{path}: a resumed run keeps its plan, which was not made for {settings.describe(name)} "
                    f"but for {was}"
                )


def _meaning(name: str, value: Any) -> object:
    """One budget or path has many spellings."""
    if name == "budget":
        return parse_budget(value)
    return [Path(path).resolve() for path in value] if name == "corpus_path" else value
