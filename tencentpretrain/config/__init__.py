"""Frozen, validated settings. A field's name is at once its flag and its key in a JSON config.

Nothing here imports torch, so `--help` and a mistyped flag answer at once.
"""

from tencentpretrain.config.data import DataConfig, TokenizerConfig
from tencentpretrain.config.model import ModelConfig
from tencentpretrain.config.run import OptimConfig, RunConfig
from tencentpretrain.config.settings import read_model_config

__all__ = ["DataConfig", "ModelConfig", "OptimConfig", "RunConfig", "TokenizerConfig", "read_model_config"]
