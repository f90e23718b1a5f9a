"""Work that goes on beside training."""

import contextvars
import threading
from collections.abc import Callable

import torch.distributed as dist

from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.group import COLLECTIVE_TIME

_DONE, _RUNNING, _FAILED = range(3)


class Background:
    """Runs jobs one after the other, and none after one has failed. Every rank must make the same calls."""

    def __init__(self) -> None:
        self.group = None
        """Where the ranks' jobs meet, apart from training's traffic."""
        if distributed.size() > 1:
            self.group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIME)
        self._latest: threading.Thread | None = None
        self._failure: Exception | None = None

    def submit(self, job: Callable[[], object], ended: threading.Event | None = None) -> None:
        """Queue a job, which must fail on all ranks or on none. `ended` is set however it goes."""
        earlier = self._latest

        def run() -> None:
            try:
                if earlier is not None:
                    earlier.join()
                if self._failure is None:
                    job()
            except Exception as error:
                self._failure = error
            finally:
                if ended is not None:
                    ended.set()

        # A daemon, so that a second Ctrl-C need not wait for it.
        self._latest = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        self._latest.start()

    def check(self) -> None:
        """Raise if a job has failed, without waiting for one that is running."""
        if self._latest is None:
            return
        own = _RUNNING if self._latest.is_alive() else _DONE
        if distributed.largest(own if self._failure is None else _FAILED) != _RUNNING:
            self.wait()

    def wait(self) -> None:
        """Wait for all jobs, and raise if one failed."""
        if self._latest is not None:
            self._latest.join()
        failure, self._latest, self._failure = self._failure, None, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Give up the group's threads and sockets, once no job is left."""
        if self.group is not None:
            dist.destroy_process_group(self.group)
