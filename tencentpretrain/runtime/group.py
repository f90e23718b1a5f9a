"""Join the ranks into a process group, and end the job when one of them is lost."""

import contextlib
import logging
import os
import re
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch.distributed

from tencentpretrain.errors import InputError, RankLost
from tencentpretrain.runtime.place import Place

logger = logging.getLogger(__name__)
dist: Any = torch.distributed  # Its stubs leave out the stores.

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 30
_LEAVING_SECONDS = 2
_FREEING_SECONDS = 0.2
_MEETING_TIME = timedelta(minutes=30)
# The heartbeat notices a dead rank, so a collective may wait for as long as the leader needs to save.
COLLECTIVE_TIME = timedelta(hours=6)
_BROKEN_CONNECTION = re.compile("Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv")


@contextlib.contextmanager
def joined(place: Place, backend: str) -> Iterator[None]:
    """Be a member of the run's process group for the duration."""
    if dist.is_initialized():  # The calling program has its own group.
        yield
        return
    if place.address.startswith("tcp:"):
        logger.info("Waiting for %d ranks at %s", place.size, place.address)
    try:
        store, *_ = next(dist.rendezvous(place.address, place.rank, place.size, timeout=_MEETING_TIME))
        store = dist.PrefixStore("tencentpretrain", store)
        if place.address == "env://":  # torchrun keeps its store, and the old keys, when it restarts the ranks.
            store = dist.PrefixStore(name_attempt(store, place), store)
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=COLLECTIVE_TIME)
    except (dist.DistError, ValueError) as error:
        raise InputError(f"the ranks could not meet at {place.address}: {str(error).splitlines()[0]}") from error
    try:
        with _Heartbeat(store, place):
            if backend == "gloo":  # A rank that fails at once must not leave while another is still connecting.
                dist.barrier()
            yield
    except BaseException as error:
        # NCCL waits here for ranks that are waiting for this one, and the cause would never be printed.
        leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
        leaving.start()
        leaving.join(_LEAVING_SECONDS)
        if isinstance(error, RuntimeError) and _BROKEN_CONNECTION.search(str(error)):
            raise RankLost(f"rank {place.rank} lost its connection to another rank") from error
        raise
    leave()


def leave() -> None:
    """Give up the group, so that the process can end."""
    dist.destroy_process_group()
    # gloo's threads may outlive it, and need the GIL to free their last tensors. If Python is exiting by then, they
    # abort the process, and a run that finished would seem to have failed. Nothing tells when they are done.
    time.sleep(_FREEING_SECONDS)


def name_attempt(store: Any, place: Place) -> str:
    """Return a name that the ranks now starting agree on, whatever earlier ones left in the store.

    torchrun's count of restarts would not do, as a node that replaces another counts from zero.
    """
    own = secrets.token_hex(8)
    if place.rank:
        store.set(f"ticket/{place.rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{place.rank}", "")
        return name
    deadline = time.monotonic() + _MEETING_TIME.total_seconds()
    for other in range(1, place.size):
        while not store.check([f"{own}/heard/{other}"]):  # Until then, the ticket may be an old one.
            if time.monotonic() > deadline:
                raise ValueError(f"rank {other} did not come")
            store.set(f"answer/{store.get(f'ticket/{other}').decode()}", own)
            time.sleep(0.005)
    return own


class _CounterFiles:
    """Counts in a small file per key, beside a store in a file, which would grow with every beat."""

    def __init__(self, store_path: str) -> None:
        self._store_path = store_path

    def path_of(self, key: str) -> Path:
        return Path(f"{self._store_path}.{key.replace('/', '.')}")

    def add(self, key: str, amount: int) -> int:
        try:
            count = int(self.path_of(key).read_text() or 0) + amount
        except FileNotFoundError:
            count = amount
        if amount:
            self.path_of(key).write_text(str(count))
        return count


class _Heartbeat(contextlib.ExitStack):
    """A process that dies closes its sockets, but a machine that vanishes does not. So each rank watches the next."""

    def __init__(self, store: Any, place: Place) -> None:
        super().__init__()
        self._store, self._rank, self._next = store.clone(), place.rank, (place.rank + 1) % place.size
        self._heard, self._done = 0, threading.Event()
        if place.address.startswith("file:"):
            self._store = _CounterFiles(urlsplit(place.address).path)
            self.callback(self._store.path_of(f"beats/{place.rank}").unlink, missing_ok=True)
        # Two threads, because a call to the store blocks if the lost machine was its host.
        beater = threading.Thread(target=self._beat, daemon=True)
        beater.start()
        threading.Thread(target=self._watch, daemon=True).start()
        threading.Thread(target=self._follow_deepspeed_launcher, daemon=True).start()
        self.callback(beater.join, 5 * _BEAT_SECONDS)
        self.callback(self._done.set)

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # The store is gone, and the silence will tell.
            while not self._done.wait(_BEAT_SECONDS):
                self._store.add(f"beats/{self._rank}", 1)
                self._heard = self._store.add(f"beats/{self._next}", 0)

    def _watch(self) -> None:
        # Beats are counted rather than timed, so that a job that is suspended whole wakes up well.
        heard = silent = 0
        while not self._done.wait(_BEAT_SECONDS):
            heard, silent = self._heard, silent + 1 if self._heard == heard else 0
            if silent == _SILENT_BEATS:
                lost = RankLost(f"rank {self._rank} has not heard from rank {self._next} for {silent} seconds")
                print(f"error: {lost}", file=sys.stderr, flush=True)
                os._exit(lost.exit_code)  # The main thread is stuck in a collective.

    def _follow_deepspeed_launcher(self) -> None:
        """The `deepspeed` command dies of SIGTERM without passing it on, and orphans the helper that started us."""
        if "CROSS_RANK" not in os.environ:  # That helper sets it.
            return
        import psutil

        with contextlib.suppress(psutil.Error):
            helper = psutil.Process(os.getppid())
            command = helper.ppid()
            while not self._done.wait(_BEAT_SECONDS):
                if helper.ppid() != command:
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
