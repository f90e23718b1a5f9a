"""Rate schedules: pure functions of the number of updates already made, so they have no state to resume."""

import math
from collections.abc import Callable

from tencentpretrain.config import OptimConfig
from tencentpretrain.registry import Registry

_FINAL_RATE = 1e-7  # Of the polynomial and inverse_sqrt schedules.


class Schedule:
    """Gives the learning rate when called with the number of updates already made."""

    def __init__(self, config: OptimConfig, total_updates: int) -> None:
        self.peak = config.learning_rate
        self.total = total_updates
        self.warmup = total_updates * config.warmup
        self.decay = total_updates * config.lr_decay
        self._rate = str2scheduler[config.scheduler]

    def __call__(self, done: int) -> float:
        return self._rate(self, done)

    def progress(self, done: int) -> float:
        """Return a share that is 0 at the end of the warm-up and 1 at the end of the run."""
        return (done - self.warmup) / max(1, self.total - self.warmup)


Rate = Callable[[Schedule, int], float]


def _after_warmup(rate: Rate) -> Rate:
    def warmed(schedule: Schedule, done: int) -> float:
        return schedule.peak * done / max(1, schedule.warmup) if done < schedule.warmup else rate(schedule, done)

    return warmed


def _constant(schedule: Schedule, done: int) -> float:
    return schedule.peak


def _linear(schedule: Schedule, done: int) -> float:
    return schedule.peak * max(0, (schedule.total - done) / max(1, schedule.total - schedule.warmup))


def _cosine(schedule: Schedule, done: int) -> float:
    return schedule.peak * (1 + math.cos(math.pi * schedule.progress(done))) / 2


def _single_cosine(schedule: Schedule, done: int) -> float:
    return _cosine(schedule, done) if schedule.progress(done) < 1 else 0.0


def _polynomial(schedule: Schedule, done: int) -> float:
    if done >= schedule.total:
        return _FINAL_RATE
    return (schedule.peak - _FINAL_RATE) * (schedule.total - done) / (schedule.total - schedule.warmup) + _FINAL_RATE


def _inverse_sqrt(schedule: Schedule, done: int) -> float:
    warmup = max(1, schedule.warmup)
    if done < warmup:
        return schedule.peak * done / warmup
    return schedule.peak * math.sqrt(warmup / done) if done <= schedule.total else _FINAL_RATE


def _tri_stage(schedule: Schedule, done: int) -> float:
    if done < schedule.warmup:
        return schedule.peak * (0.01 + 0.99 * done / schedule.warmup)
    decayed = (done - schedule.total + schedule.decay) / max(1, schedule.decay)
    return schedule.peak * 0.05 ** (max(0, decayed) if done <= schedule.total else 1)


def _hold_then_decay(schedule: Schedule, done: int) -> float:
    decay_updates = max(1, min(schedule.decay, schedule.total - schedule.warmup))
    return schedule.peak * min(1, max(0, schedule.total - done) / decay_updates)


str2scheduler: Registry[Rate] = Registry(
    "scheduler",
    {
        "linear": _after_warmup(_linear),
        "cosine": _after_warmup(_cosine),
        "cosine_with_restarts": _after_warmup(_single_cosine),
        "polynomial": _after_warmup(_polynomial),
        "constant": _constant,
        "constant_with_warmup": _after_warmup(_constant),
        "inverse_sqrt": _inverse_sqrt,
        "tri_stage": _tri_stage,
        "wsd": _after_warmup(_hold_then_decay),
    },
)
