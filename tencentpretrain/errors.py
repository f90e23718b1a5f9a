"""Failures that a command reports in one line, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class Failure(Exception):
    """The work cannot go on, through no fault of the input."""

    exit_code = 1


class InputError(Failure):
    """A file or a setting is wrong. The message names which, and why."""

    exit_code = 2


class Diverged(Failure):
    """A loss, a gradient or a weight is no longer finite."""


class Interrupted(Failure):
    """A signal ended the work."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {module}: run pip install '.[{extra}]' in the checkout ({error})") from error
