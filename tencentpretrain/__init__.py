"""Padding-free pre-training and fine-tuning. docs/architecture.md lists the public names."""

from tencentpretrain.api import finetune, load, preprocess, pretrain, train
from tencentpretrain.version import __version__

__all__ = ["__version__", "finetune", "load", "preprocess", "pretrain", "train"]
