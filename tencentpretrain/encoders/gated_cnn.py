"""The gated convolutional language model (Dauphin et al. 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders.base import Encoder
from tencentpretrain.layers.attention_plan import select_rows


class GatedCnnEncoder(Encoder):
    """Parameters have the original's shapes, second biases included. A convolution is a product over windows."""

    sight = "causal"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        emb_size, hidden_size, depth = map(config.require, ("emb_size", "hidden_size", "layers_num"))
        self.taps: int = config.require("kernel_size")
        self.block_size: int = config.require("block_size")

        def second_bias() -> nn.Parameter:
            return nn.Parameter(torch.randn(1, hidden_size, 1, 1))

        self.conv_b1, self.gate_b1 = second_bias(), second_bias()
        self.conv_1, self.gate_1 = (nn.Conv2d(1, hidden_size, (self.taps, emb_size)) for _ in range(2))
        self.conv = nn.ModuleList(nn.Conv2d(hidden_size, hidden_size, (self.taps, 1)) for _ in range(depth - 1))
        self.gate = nn.ModuleList(nn.Conv2d(hidden_size, hidden_size, (self.taps, 1)) for _ in range(depth - 1))
        self.conv_b, self.gate_b = (nn.ParameterList(second_bias() for _ in range(depth - 1)) for _ in range(2))

    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        lags = torch.arange(self.taps - 1, -1, -1, device=x.device)
        # [T, taps]: the rows that each token's window reads, counted from 1; 0 stands for before the sequence.
        sources = torch.arange(1, len(x) + 1, device=x.device)[:, None] - lags
        sources = sources.masked_fill(stream.layout.positions[:, None] < lags, 0)

        def windows(states: Tensor) -> Tensor:
            return F.pad(states, (0, 0, 1, 0)).index_select(0, sources.flatten()).unflatten(0, sources.shape)

        x = residual = _gated(windows(x).flatten(1), self.conv_1, self.conv_b1, self.gate_1, self.gate_b1)
        for number, layer in enumerate(zip(self.conv, self.conv_b, self.gate, self.gate_b, strict=True), 1):
            x = _gated(windows(x).transpose(1, 2).flatten(1), *layer)
            if number % self.block_size == 0:
                x = residual = x + residual
        return select_rows(x, rows)


def _gated(windows: Tensor, conv: nn.Module, conv_bias: Tensor, gate: nn.Module, gate_bias: Tensor) -> Tensor:
    def convolve(layer: nn.Module, second_bias: Tensor) -> Tensor:
        weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        return F.linear(windows, weight.flatten(1), bias + second_bias.flatten())

    return convolve(conv, conv_bias) * convolve(gate, gate_bias).sigmoid()
