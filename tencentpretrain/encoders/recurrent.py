"""Recurrent encoders. A backward pass starts at seq_length, in the padding, because trained weights expect it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders.base import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention_plan import select_rows
from tencentpretrain.layers.dropout import Dropout

Cell = Callable[..., nn.RNNBase]


class RecurrentEncoder(Encoder):
    """Runs one stack. With `bidirectional`, the directions mix after every layer."""

    def __init__(self, cell: Cell, config: ModelConfig) -> None:
        super().__init__()
        self.reads_padding = config.bidirectional
        self.sight = "fully_visible" if config.bidirectional else "causal"
        self.rnn = _stack(cell, config, is_half=config.bidirectional, bidirectional=config.bidirectional)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        states = _run(self.rnn, stream.layout.pad(x))
        return self.dropout(select_rows(stream.layout.unpad(states), rows))


class TwoWayEncoder(Encoder):
    """Runs two stacks that never meet, as in ELMo."""

    reads_padding = True
    sight = "two_way"

    def __init__(self, cell: Cell, config: ModelConfig) -> None:
        super().__init__()
        self.rnn_forward = _stack(cell, config, is_half=True)
        self.rnn_backward = _stack(cell, config, is_half=True)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        padded = stream.layout.pad(x)
        states = torch.cat([_run(self.rnn_forward, padded), _run(self.rnn_backward, padded.flip(1)).flip(1)], dim=-1)
        return self.dropout(select_rows(stream.layout.unpad(states), rows))


def _stack(cell: Cell, config: ModelConfig, is_half: bool, bidirectional: bool = False) -> nn.RNNBase:
    emb_size, hidden_size, depth = map(config.require, ("emb_size", "hidden_size", "layers_num"))
    if is_half and hidden_size % 2:
        raise InputError(f"hidden_size {hidden_size} must be even, to be shared by two directions")
    width = hidden_size // 2 if is_half else hidden_size
    dropout = config.dropout if depth > 1 else 0
    return cell(emb_size, width, depth, batch_first=True, dropout=dropout, bidirectional=bidirectional)


def _run(stack: nn.RNNBase, padded: Tensor) -> Tensor:
    # Under autocast a CPU's recurrent kernels exist only for some processors.
    with torch.autocast("cpu", enabled=False):
        return stack(padded)[0]
