"""Join the ranks into a process group, and end the job when one of them is lost."""

import contextlib
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed

from tencentpretrain.errors import InputError, RankLost
from tencentpretrain.runtime.place import Place

logger = logging.getLogger(__name__)
dist: Any = torch.distributed  # Its stubs leave out the stores.

_BEAT_SECONDS = 1.0
_SILENT_BEATS = 30
_MEETING_TIME = timedelta(minutes=30)
# The heartbeat notices a dead rank, so a collective may wait for as long as the leader needs to save.
_COLLECTIVE_TIME = timedelta(hours=6)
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
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(f"tencentpretrain{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_COLLECTIVE_TIME)
    except (dist.DistError, ValueError) as error:
        raise InputError(f"the ranks could not meet at {place.address}: {str(error).splitlines()[0]}") from error
    try:
        with _Heartbeat(store.clone(), place):
            if backend == "gloo":  # A rank that fails at once must not leave while another is still connecting.
                dist.barrier()
            yield
    except RuntimeError as error:
        if _BROKEN_CONNECTION.search(str(error)):
            raise RankLost(f"rank {place.rank} lost its connection to another rank") from error
        raise
    finally:
        dist.destroy_process_group()


class _Heartbeat(contextlib.ExitStack):
    """A process that dies closes its sockets, but a machine that vanishes does not. So each rank watches the next."""

    def __init__(self, store: Any, place: Place) -> None:
        super().__init__()
        self._store, self._rank, self._next = store, place.rank, (place.rank + 1) % place.size
        self._heard, self._done = 0, threading.Event()
        # Two threads, because a call to the store blocks if the lost machine was its host.
        beater = threading.Thread(target=self._beat, daemon=True)
        beater.start()
        threading.Thread(target=self._watch, daemon=True).start()
        threading.Thread(target=self._follow_deepspeed_launcher, daemon=True).start()
        self.callback(beater.join, 5 * _BEAT_SECONDS)
        self.callback(self._done.set)

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store is gone, and the silence will tell.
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
