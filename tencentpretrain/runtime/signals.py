"""Turn SIGTERM and Ctrl-C into a request to stop at the next update."""

import contextlib
import signal
import threading
from types import FrameType


class StopRequest(contextlib.ExitStack):
    """Notes SIGTERM and SIGINT for the duration, so that the work can stop where it is safe."""

    def __init__(self, may_be_forced: bool = True) -> None:
        super().__init__()
        self.signal_number, self._may_be_forced = 0, may_be_forced
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._may_be_forced and number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        self.signal_number = number
