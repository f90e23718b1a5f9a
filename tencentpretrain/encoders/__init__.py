"""Encoders: from embeddings [T, E] to states [T, H]."""

import functools
from collections.abc import Callable

from torch import nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders.base import Encoder
from tencentpretrain.encoders.gated_cnn import GatedCnnEncoder
from tencentpretrain.encoders.recurrent import RecurrentEncoder, TwoWayEncoder
from tencentpretrain.encoders.transformer import TransformerEncoder
from tencentpretrain.registry import Registry

__all__ = ["Encoder", "str2encoder"]

str2encoder: Registry[Callable[[ModelConfig], Encoder]] = Registry(
    "encoder",
    {
        "transformer": TransformerEncoder,
        "rnn": functools.partial(RecurrentEncoder, nn.RNN),
        "lstm": functools.partial(RecurrentEncoder, nn.LSTM),
        "gru": functools.partial(RecurrentEncoder, nn.GRU),
        "birnn": functools.partial(TwoWayEncoder, nn.RNN),
        "bilstm": functools.partial(TwoWayEncoder, nn.LSTM),
        "bigru": functools.partial(TwoWayEncoder, nn.GRU),
        "gatedcnn": GatedCnnEncoder,
    },
)
