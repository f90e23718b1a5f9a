"""Keep what a command writes off what it reads, and off earlier results.

Readers and writers report each file here, so this also covers those that no flag names, such as an adapter's base.
"""

import contextlib
import filecmp
import itertools
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

Role = Literal["input", "output", "log"]


class LogOverlap(InputError):
    """--log_path names a file that the command needs for something else."""


class Aside:
    """The folder OUTPUT.earlier-N, made on first use, for what an earlier command left at an output path."""

    def __init__(self, output: str | Path) -> None:
        self._output = Path(os.path.normpath(Path(output).absolute()))
        self._folder: Path | None = None

    def take(self, path: Path) -> None:
        """Move a file here. One that the command also reads is copied."""
        if self._folder is None:
            folders = (Path(f"{self._output}.earlier-{number}") for number in itertools.count(1))
            self._folder = next(folder for folder in folders if not folder.exists())
            where = os.path.relpath(self._folder)
            logger.warning("The earlier result at this output path is now in %s; --overwrite would delete it", where)
        target = self._folder / os.path.relpath(path, self._output.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_input(path):
            shutil.copy2(path, target)
        else:
            shutil.move(path.resolve(), target)


@dataclass(frozen=True)
class Ledger:
    """What one command has read and will write. It pickles, so that spawned ranks can go on with it."""

    roles: dict[tuple[int, int], tuple[Role, Path]] | None = field(default_factory=dict)  # By device and inode.
    guarded: dict[Path, Aside] = field(default_factory=dict)
    asides: dict[Path, Aside] = field(default_factory=dict)  # By output path.


_ledger: ContextVar[Ledger] = ContextVar("ledger")


def current() -> Ledger:
    """Return the running command's ledger. Outside a command nothing is recorded."""
    return _ledger.get(Ledger(roles=None))


@contextlib.contextmanager
def keeping(ledger: Ledger) -> Iterator[None]:
    """Record in this ledger for the duration."""
    token = _ledger.set(ledger)
    try:
        yield
    finally:
        _ledger.reset(token)


def own_files() -> contextlib.AbstractContextManager[None]:
    """Let the command read back what it wrote itself."""
    return keeping(replace(current(), roles=None))


def step() -> contextlib.AbstractContextManager[None]:
    """Forget afterwards what is read and written here, so that the command's next step may use it."""
    roles = current().roles
    return keeping(replace(current(), roles=None if roles is None else dict(roles)))


def aside_of(output: Path) -> Aside:
    """Return the one folder for all that this command moves away from an output path."""
    return current().asides.setdefault(output.absolute(), Aside(output))


def note(path: str | Path, role: Role, remember: bool = True) -> None:
    """Record how the command uses a file, and refuse if it has another use already."""
    roles, identity = current().roles, _identity(path)
    if roles is None or identity is None:
        return
    uses = {role, _role_of(identity) or role}
    if len(uses) > 1 and "log" in uses:
        other = "input" if "input" in uses else "output"
        raise LogOverlap(f"{path}: is also an {other} of this command; name another file as --log_path")
    if len(uses) > 1:
        raise InputError(f"{path}: is also an input of this command; name another file to write")
    if remember:
        roles[identity] = role, Path(path)


def is_input(path: str | Path) -> bool:
    """Whether the command has read this file, or was told to."""
    return _role_of(_identity(path)) == "input"


def release(path: Path) -> None:
    """Allow the command to replace this input."""
    if (roles := current().roles) and (identity := _identity(path)):
        roles.pop(identity, None)


def guard(paths: Iterable[Path], aside: Aside) -> None:
    """Have these files moved aside, should the command come to replace or remove them."""
    current().guarded.update((path.resolve(), aside) for path in paths if path.is_file())


def unguard(path: Path) -> None:
    """Let the command replace this file without keeping it."""
    current().guarded.pop(path.resolve(), None)


def make_room(path: Path, successor: Path | None = None) -> None:
    """Move a guarded file aside, unless its successor has the same bytes."""
    note(path, "output")
    aside = current().guarded.pop(path.resolve(), None)
    if aside and path.is_file() and not (successor and filecmp.cmp(path, successor, shallow=False)):
        aside.take(path)


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Links and other spellings of a file share it. Only a regular file that exists has anything to lose."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _role_of(identity: tuple[int, int] | None) -> Role | None:
    roles = current().roles
    if not roles or identity not in roles:
        return None
    role, path = roles[identity]
    return role if _identity(path) == identity else None  # The inode of a deleted file is used again.
