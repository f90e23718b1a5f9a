"""Run a function over a stream of inputs in several processes: in order, in bounded memory, and never hanging."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tqdm import tqdm

from tencentpretrain.data.corpus import Corpus, Row
from tencentpretrain.errors import Failure
from tencentpretrain.runtime.place import exit_with_parent

Input = TypeVar("Input")
Result = TypeVar("Result")

_BLOCK_CHARACTERS = 1 << 17
_MEDIA_CHARACTERS = 1 << 10  # What decoding a file counts as.
_work: Callable[[Any], Any]  # Of this worker process.


def map_corpus(
    corpus: Corpus, work: Callable[[list[Row]], Result], processes: int
) -> Generator[tuple[list[Row], Result], None, None]:
    """Yield each block of rows with the result of `work` on it, and show progress on a terminal."""
    try:
        yield from map_in_order(work, _blocks(corpus), processes if processes > 1 else 0)
    except BrokenProcessPool as error:
        raise Failure("a worker process died, perhaps for lack of memory; nothing was written") from error


def map_in_order(
    work: Callable[[Input], Result], inputs: Iterable[Input], workers: int
) -> Generator[tuple[Input, Result], None, None]:
    """Each input with its result. Without workers, the work is done here."""
    if not workers:
        yield from ((one, work(one)) for one in inputs)
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work,))
    pending: deque[tuple[Input, Future[Result]]] = deque()
    try:
        for one in inputs:
            pending.append((one, pool.submit(_run, one)))
            if len(pending) > 2 * workers:
                one, future = pending.popleft()
                yield one, _await(future, pool)
        yield from ((one, _await(future, pool)) for one, future in pending)
    except BrokenProcessPool:
        if sys.version_info < (3, 11, 5):  # There the pool would go on writing to a pipe that nobody reads.
            pool._call_queue._reader.close()  # type: ignore[attr-defined, unused-ignore]
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _await(future: Future[Result], pool: ProcessPoolExecutor) -> Result:
    """The pool misses a worker that dies halfway through sending a result, and would wait for the rest forever."""
    while not wait([future], timeout=1).done:
        workers = list(pool._processes.values())
        if not all(worker.is_alive() for worker in workers):
            # With every writer of the pipe gone, the pool reads its end and reports that it is broken.
            for worker in workers:
                worker.kill()
            pool._result_queue._writer.close()  # type: ignore[attr-defined]
    return future.result()


def _blocks(corpus: Corpus) -> Iterator[list[Row]]:
    block: list[Row] = []
    size = 0
    with tqdm(total=corpus.size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        for row in corpus:
            block.append(row)
            size += (_MEDIA_CHARACTERS if corpus.format.has_media else 16) + sum(map(len, row.cells.values()))
            if size >= _BLOCK_CHARACTERS:
                yield block
                bar.update(corpus.bytes_read - bar.n)
                block, size = [], 0
        if block:
            yield block


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()


def _run(one: Any) -> Any:
    return _work(one)
