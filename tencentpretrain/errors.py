"""Failures that a command reports in one line, without a traceback."""

import difflib
import importlib
import math
import re
import reprlib
import signal
from collections.abc import Iterable
from types import ModuleType

_LONGEST_MESSAGE = 1500
_UNPRINTABLE = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")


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

    def __reduce__(self) -> tuple[type["Interrupted"], tuple[str, int]]:
        return Interrupted, (self.args[0], self.exit_code - 128)  # A rank sends it to the process that spawned it.


class RankLost(Failure):
    """Another process of the run has died."""

    def __str__(self) -> str:
        return f"{self.args[0]}; --resume continues from the last save"


def as_failure(error: BaseException) -> Failure | None:
    """Return what to tell the user, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        return InputError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if isinstance(error, UnicodeEncodeError):  # Only a string from outside can hold what an encoding lacks.
        return InputError(f"{shown(error.object[max(0, error.start - 20) : error.end])} is not valid {error.encoding}")
    if isinstance(error, RuntimeError) and re.search("cannot be converted to type .* without overflow", str(error)):
        return InputError(f"a setting, or a product of settings, is too large: {error}")
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("interrupted", signal.SIGINT)
    if isinstance(error, MemoryError) or re.search("can't allocate memory|CUDA out of memory", str(error)):
        return Failure("out of memory; try a smaller model or --batch_size, or --checkpoint_activations")
    return None


def one_line(failure: Failure) -> str:
    """Return a failure's message as a line that can be printed, whatever the input that it quotes."""
    message = " ".join(str(failure).splitlines())
    if len(message) > _LONGEST_MESSAGE:  # The place comes first, and the cause last.
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]} ... {message[-half:]}"
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), message)


def shown(value: object) -> str:
    """Spell a value for a message, briefly, however long or deeply nested it is."""
    if isinstance(value, int) and abs(value) >= 10**30:  # Python refuses to print thousands of digits.
        return f"a number of {int(math.log10(abs(value))) + 1} digits"
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 80
    try:
        return brief.repr(value)
    except ValueError:
        return f"a {type(value).__name__}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a clause that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {module}: run pip install '.[{extra}]' in the checkout ({error})") from error
