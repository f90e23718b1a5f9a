"""The one way to write a file: under a private name, flushed to disk, then renamed."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger


@contextlib.contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds, and vanishes if it does not."""
    path = Path(path)
    if path.exists() and not path.is_file() and not path.is_dir():
        with path.open("wb") as device:  # /dev/stdout or a pipe must not be replaced.
            yield device
        return
    check_output(path)
    target = path.resolve()
    remove_abandoned(target.parent, re.escape(target.name))
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with blaming_the_disk(path), partial.open("xb") as file:
            try_lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            ledger.make_room(path, partial)
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def blaming_the_disk(path: Path) -> Iterator[None]:
    """Name `path` in the error of a full disk, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"{path}: cannot be written: {error.strerror}") from error
        raise


def check_output(path: str | Path, create: bool = True) -> None:
    """Create the folder of `path`, and fail before the long work if the file could not or should not be written."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name a file to write")
    ledger.note(path, "output")
    nearest = next(one for one in (path, *path.absolute().parents) if one.exists())
    if nearest != path and not nearest.is_dir():
        raise InputError(f"{path}: cannot be written: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{path}: cannot be written: permission denied")
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def scratch_folder(output: Path, command: str) -> Iterator[Path]:
    """Yield a folder that is thrown away. Beside `output` there is room, which the temporary folder may lack."""
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=f".{command}-", dir=nearest) as folder:
        yield Path(folder)


def discard(path: Path) -> None:
    """Remove a file if it is there. An earlier result is moved aside instead."""
    ledger.make_room(path)
    path.unlink(missing_ok=True)


def try_lock(file: IO[bytes]) -> bool:
    """Hold `file` until it is closed or this process dies. Return False if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks; that must not stop a run.
    return True


def remove_abandoned(folder: Path, names: str) -> None:
    """Delete what killed writers left behind of the files whose names match the regular expression."""
    pattern = re.compile(rf"\.(?:{names})\.[0-9a-f]{{8}}\.partial")
    for partial in (path for path in folder.glob(".*.partial") if pattern.fullmatch(path.name)):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
