"""Tell now and then how long a run still has to go."""

import logging
import time

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 60


class TimeLeft:
    """Goes by the clock since this process's first update, which may have compiled. So validating and saving count."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._first: tuple[int, float] | None = None
        self._next_line = 0.0

    def note(self, step: int, may_log: bool) -> None:
        """Take note that an update has ended at this step."""
        now = time.monotonic()
        if self._first is None:
            self._first = step, now
        elif may_log and step < self._last_step and now >= self._next_line:
            first_step, started = self._first
            seconds = (now - started) / (step - first_step) * (self._last_step - step)
            logger.info("About %s left until step %d", spell_duration(seconds), self._last_step)
            self._next_line = now + _SECONDS_BETWEEN_LINES


def spell_duration(seconds: float) -> str:
    """Spell a time in its two largest units, such as 2h 05m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02d}m"
    return f"{minutes}m {seconds:02d}s" if minutes else f"{seconds}s"
