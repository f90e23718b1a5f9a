"""Set up the process that a command runs in: its place among others, its log and its plugins."""

import contextlib
import importlib
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.errors import Failure, InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.files.text import check_file


class Place(NamedTuple):
    """Of one rank in a run."""

    rank: int
    local_rank: int  # Picks its GPU.
    size: int
    address: str  # Where the ranks meet.


def launcher_place() -> Place | None:
    """What torchrun or the deepspeed launcher says, if one of them started this process."""
    try:
        return Place(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    except (KeyError, ValueError):
        return None


def is_spare_rank() -> bool:
    """For commands that need one process, although a launcher starts one per device."""
    return bool((place := launcher_place()) and place.rank)


def exit_with_parent() -> None:
    """For a child of multiprocessing: do not outlive a parent that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _ConsoleHandler(logging.Handler):
    """Writes above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with contextlib.suppress(OSError):  # A closed terminal must not end a run.
            tqdm.write(self.format(record), sys.stderr, nolock=True)


@contextlib.contextmanager
def logging_to(config: ProcessConfig, rank: int = 0) -> Iterator[None]:
    """Other ranks would only repeat rank 0."""
    logger = logging.getLogger("tencentpretrain")
    logger.setLevel(logging.ERROR if rank else logging.DEBUG)
    console, files = _ConsoleHandler(config.log_level), []
    if config.log_path and not rank:
        check_output(config.log_path)
        files.append(logging.FileHandler(config.log_path, encoding="utf-8", errors="backslashreplace"))
        files[0].setLevel(config.log_file_level)
    for handler in (console, *files):
        handler.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s"))
        logger.addHandler(handler)
    try:
        yield
    except Failure as failure:
        logger.removeHandler(console)  # It gets the bare `error:` line instead.
        if files and not multiprocessing.parent_process():  # A spawned rank leaves that to its parent.
            logger.error("%s", failure)
        raise
    finally:
        for handler in (console, *files):
            logger.removeHandler(handler)
            handler.close()


def import_plugins(names: Iterable[str]) -> None:
    """The only place where a user's code runs, and only a typed flag leads here."""
    for name in names:
        folder, module = (check_file(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        if (entry := str(folder.resolve())) not in sys.path:
            sys.path.append(entry)
        try:
            imported = importlib.import_module(module)
        except (ImportError, SyntaxError) as error:
            raise InputError(f"--plugins {name}: {error}") from error
        if name.endswith(".py") and not (imported.__file__ and Path(name).samefile(imported.__file__)):
            raise InputError(f"--plugins {name}: another module is already called {module}; rename the file")
