"""Decoders: from target embeddings and the encoder's output to states."""

from collections.abc import Callable

from torch import nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.decoders.transformer import TransformerDecoder
from tencentpretrain.registry import Registry

__all__ = ["str2decoder"]

str2decoder: Registry[Callable[[ModelConfig], nn.Module]] = Registry("decoder", {"transformer": TransformerDecoder})
