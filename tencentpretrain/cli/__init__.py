"""The command line. Flags derive from the config dataclasses; torch is imported only once they have been parsed."""

import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from tencentpretrain.cli.overview import overview
from tencentpretrain.cli.parser import parse_flags
from tencentpretrain.commands import COMMANDS, Command, execute
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.errors import InputError, Interrupted, as_failure, one_line, suggest
from tencentpretrain.version import __version__


def main(command: str | None = None) -> NoReturn:
    """Run `command`, or the one that the first arguments name, and exit."""
    signal.signal(signal.SIGTERM, _interrupt)  # So that partial files are removed on the way out.
    sys.exit(run([*(command or "").split(), *sys.argv[1:]]))


def run(arguments: Sequence[str]) -> int:
    """Run a command line in this process, and return its exit code."""
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(__version__ if "--version" in arguments else overview())
        return 0
    try:
        name, command, flags = _find_command(arguments)
        typed = parse_flags(f"tencentpretrain {name}", command.summary, (*command.kinds, ProcessConfig), flags)
        execute(command, typed)
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in arguments or (failure := as_failure(error)) is None:
            raise
        print("error:", one_line(failure), file=sys.stderr)
        return failure.exit_code
    return 0


def _find_command(arguments: Sequence[str]) -> tuple[str, Command, Sequence[str]]:
    for words in (1, 2):
        if (name := " ".join(arguments[:words]).replace("-", "_")) in COMMANDS:
            return name, COMMANDS[name], arguments[words:]
    asked = " ".join(word for word in arguments[:2] if not word.startswith("-")) or arguments[0]
    raise InputError(f"no command {asked!r}{suggest(asked, COMMANDS)} (there are: {', '.join(COMMANDS)})")


def _interrupt(number: int, _: FrameType | None) -> None:
    raise Interrupted(f"stopped by {signal.Signals(number).name}", number)
