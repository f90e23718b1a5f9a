"""Biases of attention by distance: from [b, Q, K] key positions minus query positions to [b, n heads, Q, K]."""

import math

import torch
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention import scale_of

_LARGEST_DISTINCT_DISTANCE = 128
_FAR_BELOW = -1e4  # Finite, because a padding query may have no real key in its window.


def alibi_bias(heads_num: int, distances: Tensor) -> Tensor:
    """Return ALiBi's bias. Counting from the query shifts a row by a constant, and keeps near keys exact in 16 bits."""
    power = 1 << (heads_num.bit_length() - 1)
    exponents = [8 * (head + 1) / power for head in range(power)]
    exponents += [4 * (2 * head + 1) / power for head in range(heads_num - power)]
    return 2 ** -torch.tensor(exponents, device=distances.device)[:, None, None] * distances[:, None]


def window_bias(window: int, distances: Tensor) -> Tensor:
    """Hide the keys that lie more than `window` positions from the query."""
    return (distances[:, None].abs() > window) * _FAR_BELOW


class RelativePositionBias(nn.Module):
    """Learns T5's bias: near distances have a bucket each, far ones share on a logarithmic scale."""

    def __init__(self, config: ModelConfig, bidirectional: bool) -> None:
        super().__init__()
        self.bidirectional = bidirectional
        self.scale = scale_of(config)  # The original adds the bias before it scales the scores.
        self.relative_attention_bias = nn.Embedding(config.relative_attention_buckets_num, config.require("heads_num"))

    def forward(self, signed: Tensor) -> Tensor:
        """Look up each head's bias for these signed distances."""
        buckets_num = self.relative_attention_bias.num_embeddings // (2 if self.bidirectional else 1)
        distance = signed.abs() if self.bidirectional else (-signed).clamp(min=0)
        exact = buckets_num // 2
        scaled = (distance.clamp(min=exact) / exact).log() / math.log(_LARGEST_DISTINCT_DISTANCE / exact)
        far = (exact + (scaled * (buckets_num - exact)).long()).clamp(max=buckets_num - 1)
        bucket = torch.where(distance < exact, distance, far)
        if self.bidirectional:
            bucket = bucket + buckets_num * (signed > 0)
        return self.relative_attention_bias(bucket).permute(0, 3, 1, 2) * self.scale
