"""Send the package's log to the terminal and to --log_path."""

import contextlib
import logging
import multiprocessing
import sys
from collections.abc import Iterator

from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.errors import Failure
from tencentpretrain.files.atomic import check_output


class _ConsoleHandler(logging.Handler):
    """Writes above a progress bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with contextlib.suppress(OSError):  # A closed terminal must not end a run.
            tqdm.write(self.format(record), sys.stderr, nolock=True)


@contextlib.contextmanager
def logging_to(config: ProcessConfig, rank: int = 0) -> Iterator[None]:
    """Send the log where `config` says. Other ranks would only repeat rank 0, so they show just their errors."""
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
