"""The one training loop, and what it needs around it."""

from tencentpretrain.training.loop import Job, Trainer

__all__ = ["Job", "Trainer"]
