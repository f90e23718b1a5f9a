"""What `tencentpretrain --help` prints."""

import textwrap
from collections.abc import Iterable

from tencentpretrain.commands import COMMANDS

_GROUPS = ("Train", "Predict", "Generate", "Retrieve", "Convert", "Inspect")
_VERBS = {"finetune": "Fine-tune a model for", "infer": "Predict with a model for"}


def overview() -> str:
    """List the commands in their groups, on one screen."""
    lines = ["usage: tencentpretrain COMMAND [--help] [flags]"]
    for group in _GROUPS:
        own = {name: command for name, command in COMMANDS.items() if command.group == group}
        lines.append(f"{group}:")
        lines += [_entry(name, one.summary) for name, one in own.items() if " " not in name and not one.is_minor]
        for verb, summary in _VERBS.items():
            if tasks := [name for name in own if name.startswith(f"{verb} ")]:
                lines.append(_entry(f"{verb} TASK", f"{summary} {_last_words(tasks)}."))
        if minor := [name for name, command in own.items() if command.is_minor]:
            lines.append(_entry("", f"Also: {', '.join(minor)}."))
    twins = [name for name, command in COMMANDS.items() if command.group == "Twins"]
    tasks, others = [name for name in twins if " " in name], [name for name in twins if " " not in name]
    return "\n".join([*lines, f"DeepSpeed twins: TASK {_last_words(tasks)}; {_last_words(others)}"])


def _entry(name: str, text: str) -> str:
    return textwrap.fill(text, width=120, initial_indent=f"  {name:26}", subsequent_indent=" " * 28)


def _last_words(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(name.split()[-1] for name in names))
