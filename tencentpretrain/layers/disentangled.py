"""DeBERTa's additions to an encoder (He et al. 2021): attention to distances, and a convolution beside layer 0.

Shapes: b lines in a rectangle, n heads, d head width, W slots in a line, R vectors of distances.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Layout
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.feed_forward import str2act
from tencentpretrain.layers.norms import build_norm


class Distances(NamedTuple):
    """Holds the vectors of the distances that occur in a batch."""

    vectors: Tensor  # [R, H]
    rows: Tensor  # [W, W]: the vector for each query and key.


class DistanceTable(nn.Module):
    """Learns a vector for each signed distance. With buckets, far distances share on a logarithmic scale."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._farthest, self._buckets = config.disentangled_span, config.disentangled_buckets_num
        self._half = self._buckets or self._farthest
        self.embedding = nn.Embedding(2 * self._half, config.require("hidden_size"))
        self.layer_norm = build_norm(config) if config.has_disentangled_layernorm else nn.Identity()

    def forward(self, width: int, device: torch.device) -> Distances:
        """Every layer projects the vectors, so those that lines of this width cannot need are left out."""
        positions = torch.arange(width, device=device)
        reach = 1 + int(self._bucket(torch.tensor(width, device="cpu")))
        first, stop = max(0, self._half - reach), min(2 * self._half, self._half + reach)
        rows = (self._bucket(positions[:, None] - positions) + self._half).clamp(0, 2 * self._half - 1)
        return Distances(self.layer_norm(self.embedding(torch.arange(first, stop, device=device))), rows - first)

    def _bucket(self, signed: Tensor) -> Tensor:
        if not self._buckets:
            return signed
        exact, distance = self._buckets // 2, signed.abs()
        share = (distance.clamp(min=exact) / exact).log() / math.log((self._farthest - 1) / exact)
        far = (share * (exact - 1)).ceil().long() + exact
        return torch.where(distance <= exact, signed, far * signed.sign())


def distance_scores(heads: Tensor, projected: Tensor, rows: Tensor) -> Tensor:
    """Multiply each slot of `heads` [b, n, W, d] by the vectors [R, n * d] that its `rows` name, to [b, n, W, W]."""
    products = heads @ projected.unflatten(1, (heads.shape[1], -1)).permute(1, 2, 0)
    return products.gather(3, rows.expand(*heads.shape[:2], -1, -1))


class InputConvolution(nn.Module):
    """Convolves the embeddings. The encoder adds the result to the first layer's, and applies `layer_norm`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.require("hidden_size")
        self.convolution = nn.Conv1d(width, width, config.input_conv_size, padding=config.input_conv_size // 2)
        self.act, self.dropout = str2act[config.input_conv_act], Dropout(config.dropout)
        self.layer_norm = build_norm(config)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Map [T, H] to [T, H]."""
        return self.act(self.dropout(layout.unpad(self.convolution(layout.pad(x).mT).mT)))
