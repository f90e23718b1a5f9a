"""Checkpoints: the original's flat state dicts, with a description of the model riding along."""

from tencentpretrain.checkpoint.loading import load_weights
from tencentpretrain.checkpoint.weights import Checkpoint, read_checkpoint, save_checkpoint

__all__ = ["Checkpoint", "load_weights", "read_checkpoint", "save_checkpoint"]
