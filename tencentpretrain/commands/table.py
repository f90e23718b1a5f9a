"""How a command is declared."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tencentpretrain.config.groups import Kinds
from tencentpretrain.config.options import Config
from tencentpretrain.config.settings import Settings

Work = Callable[[Settings], Any]


class Command(NamedTuple):
    """A command's flags, its work, and its place in `--help`."""

    summary: str
    kinds: Kinds
    work: Work
    group: str
    is_minor: bool = False
    """The overview gives only its name."""
    leader_only: bool = False
    """If a launcher starts several processes, the first does all the work."""
    implied: Mapping[str, Any] = {}
    """Flags that its name stands for."""


COMMANDS: dict[str, Command] = {}


def command(*kinds: type[Config], is_minor: bool = False, leader_only: bool = False) -> Callable[[Work], Work]:
    """Declare a function as the command of its name. Its docstring is the summary, and its file the help group."""

    def declare(work: Work) -> Work:
        group = work.__module__.rpartition(".")[2].capitalize()
        COMMANDS[work.__name__] = Command(work.__doc__ or "", kinds, work, group, is_minor, leader_only)
        return work

    return declare
