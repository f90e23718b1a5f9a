"""Padding-free pre-training and fine-tuning. docs/architecture.md lists the public names."""

from tencentpretrain.api import build_index, finetune, load, load_index, preprocess, pretrain, train
from tencentpretrain.version import __version__

__all__ = ["__version__", "build_index", "finetune", "load", "load_index", "preprocess", "pretrain", "train"]
