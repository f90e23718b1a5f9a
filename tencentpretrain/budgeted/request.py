"""What `train` knows before it imports torch."""

import math
import time
from typing import NamedTuple

from tencentpretrain.budgeted.text import Text
from tencentpretrain.config.budget import Budget
from tencentpretrain.config.settings import Settings


class Request(NamedTuple):
    """Holds the user's flags, the budget and the surveyed corpus."""

    settings: Settings
    budget: Budget
    text: Text
    started: float
    """By time.monotonic."""

    @property
    def seconds_spent(self) -> float:
        """Since the command began."""
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        """A budget of tokens leaves all the time there is."""
        return (self.budget.seconds or math.inf) - self.seconds_spent

    @property
    def has_own_length(self) -> bool:
        """Whether a flag says how long to train, so that the budget only sizes the model."""
        return any(map(self.settings.is_given, ("total_steps", "epochs_num", "total_tokens")))

    @property
    def is_timed(self) -> bool:
        """Whether the number of steps depends on this machine's speed."""
        return self.budget.seconds is not None and not self.has_own_length
