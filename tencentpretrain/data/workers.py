"""Run a function over blocks of a corpus in several processes: in order, in bounded memory, and never hanging."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tqdm import tqdm

from tencentpretrain.data.corpus import Corpus, Row
from tencentpretrain.errors import Failure
from tencentpretrain.process import exit_with_parent

Result = TypeVar("Result")

_BLOCK_CHARACTERS = 1 << 17
_work: Callable[[list[Row]], Any]  # Of this worker process.


def map_corpus(
    corpus: Corpus, work: Callable[[list[Row]], Result], processes: int
) -> Generator[tuple[list[Row], Result], None, None]:
    """Yield each block of rows with the result of `work` on it, and show progress on a terminal."""
    blocks = _blocks(corpus)
    if processes == 1:
        yield from ((block, work(block)) for block in blocks)
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(processes, context, _start_worker, (work,))
    pending: deque[tuple[list[Row], Future[Result]]] = deque()
    try:
        for block in blocks:
            pending.append((block, pool.submit(_run, block)))
            if len(pending) > 2 * processes:
                block, future = pending.popleft()
                yield block, _await(future, pool)
        yield from ((block, _await(future, pool)) for block, future in pending)
    except BrokenProcessPool as error:
        raise Failure("a worker process died, perhaps for lack of memory; nothing was written") from error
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
            size += 16 + sum(map(len, row.cells.values()))
            if size >= _BLOCK_CHARACTERS:
                yield block
                bar.update(corpus.bytes_read - bar.n)
                block, size = [], 0
        if block:
            yield block


def _start_worker(work: Callable[[list[Row]], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()


def _run(block: list[Row]) -> Any:
    return _work(block)
