"""Run a function over a stream of inputs in several processes: in order, in bounded memory, and never hanging.

Each worker has a pipe of its own, so its death ends that pipe. The workers of ProcessPoolExecutor and of torch's
DataLoader share one, and a death halfway through a result leaves the reader waiting for the rest.
"""

import contextlib
import os
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from multiprocessing import current_process, get_context
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tqdm import tqdm

from tencentpretrain.data.corpus import Corpus, Row
from tencentpretrain.errors import Failure, as_failure
from tencentpretrain.runtime.place import exit_with_parent

Input = TypeVar("Input")
Result = TypeVar("Result")

_BLOCK_CHARACTERS = 1 << 17
_MEDIA_CHARACTERS = 1 << 10  # What decoding a file counts as.


class WorkerDied(Failure):
    """A worker process ended before it had sent all its results."""


def map_corpus(
    corpus: Corpus, work: Callable[[list[Row]], Result], processes: int
) -> Generator[tuple[list[Row], Result], None, None]:
    """Yield each block of rows with the result of `work` on it, and show progress on a terminal."""
    return map_in_order(work, _blocks(corpus), processes if processes > 1 else 0)


def map_in_order(
    work: Callable[[Input], Result], inputs: Iterable[Input], workers: int
) -> Generator[tuple[Input, Result], None, None]:
    """Yield each input with its result, or raise what `work` raised. Without workers, the work is done here."""
    if not workers:
        yield from ((one, work(one)) for one in inputs)
        return
    with contextlib.ExitStack() as stack:
        pool = [stack.enter_context(_Worker(work)) for _ in range(workers)]
        pending: deque[tuple[Input, Future[bytes]]] = deque()
        for one, worker in zip(inputs, cycle(pool)):
            pending.append((one, worker.submit(one)))
            if len(pending) > 2 * workers:
                oldest, reply = pending.popleft()
                yield oldest, _result_of(reply)
        yield from ((one, _result_of(reply)) for one, reply in pending)


class _Worker(contextlib.ExitStack):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        super().__init__()
        context = get_context("fork") if sys.platform == "linux" else get_context("spawn")
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(work, far_end), daemon=True)
        with far_end:  # Only the worker may hold it.
            process.start()
        self.enter_context(self._pipe)
        # A pipe holds little, so a thread waits on each direction while the caller goes on.
        self._sender = self.enter_context(ThreadPoolExecutor(1))
        self._receiver = self.enter_context(ThreadPoolExecutor(1))
        self.callback(process.join)
        self.callback(process.kill)  # Comes first on exit, and so frees both threads.

    def submit(self, one: object) -> Future[bytes]:
        self._sender.submit(self._pipe.send_bytes, pickle.dumps(one))
        return self._receiver.submit(self._pipe.recv_bytes)


def _serve(work: Callable[[Any], Any], pipe: Connection) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    current_process().daemon = False  # The parent still ends it on exit, but a plugin may start processes here.
    with contextlib.suppress(EOFError, OSError):  # The parent is gone.
        while True:
            one = pipe.recv()
            try:
                result = work(one)
            except Exception as error:
                result = as_failure(error) or RuntimeError(traceback.format_exc())  # Not every exception pickles.
            # With pipe.send, tensors would go through /dev/shm, which containers keep small.
            pipe.send_bytes(pickle.dumps(result))


def _result_of(reply: Future[bytes]) -> Any:
    if error := reply.exception():
        raise WorkerDied("a worker process died, perhaps for lack of memory; nothing was written") from error
    result = pickle.loads(reply.result())
    if isinstance(result, Exception):
        raise result
    return result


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
