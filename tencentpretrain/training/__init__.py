"""The one training loop, and what it needs around it."""

from tencentpretrain.training.job import Job
from tencentpretrain.training.loop import Trainer

__all__ = ["Job", "Trainer"]
