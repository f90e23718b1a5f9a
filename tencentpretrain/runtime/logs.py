"""Send the package's log to the terminal and to --log_path."""

import contextlib
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.errors import Failure
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output

logger = logging.getLogger(__name__)

_SNIFFED_BYTES = 1024


class _ConsoleHandler(logging.Handler):
    """Writes above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with contextlib.suppress(OSError):  # A closed terminal must not end a run.
            tqdm.write(self.format(record), sys.stderr, nolock=True)


class _FileHandler(logging.FileHandler):
    """Appends to --log_path, and gives up with one warning if it cannot: a full disk must not end a run."""

    def __init__(self, name: str, level: str) -> None:
        with ledger.own_files():
            check_output(name)
        self._path, self._is_broken = Path(name), False
        self._found_size = self._path.stat().st_size if self._path.exists() else None
        super().__init__(name, encoding="utf-8", errors="backslashreplace")
        self.setLevel(level)
        ledger.note(name, "log")

    def check_is_text(self) -> None:
        """Refuse to append to a checkpoint or a dataset, even one that this command does not use."""
        if self._path.is_file():
            with self._path.open("rb") as file:
                if b"\0" in file.read(_SNIFFED_BYTES):
                    raise ledger.LogOverlap(f"{self._path}: is no text file; name another file as --log_path")

    def withdraw(self) -> None:
        """Leave the file as it was found."""
        if self._found_size is None:
            self._path.resolve().unlink(missing_ok=True)
        elif self._path.stat().st_size > self._found_size:
            os.truncate(self._path, self._found_size)

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self._is_broken:
            self._is_broken = True
            logger.warning("%s: cannot be written (%s), so the log goes on here only", self._path, error.strerror)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def logging_to(config: ProcessConfig, rank: int = 0) -> Iterator[None]:
    """Send the log where `config` says. Other ranks would only repeat rank 0, so they show just their errors."""
    package = logging.getLogger("tencentpretrain")
    package.setLevel(logging.ERROR if rank else logging.DEBUG)
    console = _ConsoleHandler(config.log_level)
    files = [_FileHandler(config.log_path, config.log_file_level)] if config.log_path and not rank else []
    for handler in (console, *files):
        handler.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s"))
        package.addHandler(handler)
    try:
        for file in files:
            file.check_is_text()
        yield
    except ledger.LogOverlap:
        for file in files:
            file.withdraw()
        raise
    except Failure as failure:
        package.removeHandler(console)  # It gets the bare `error:` line instead.
        if files and not multiprocessing.parent_process():  # A spawned rank leaves that to its parent.
            package.error("%s", failure)
        raise
    finally:
        for handler in (console, *files):
            package.removeHandler(handler)
            handler.close()


@contextlib.contextmanager
def quiet(level: int = logging.ERROR) -> Iterator[None]:
    """Drop the messages below this level, as for work that will be done again in earnest."""
    package = logging.getLogger("tencentpretrain")
    before = package.level
    package.setLevel(max(level, before))
    try:
        yield
    finally:
        package.setLevel(before)
