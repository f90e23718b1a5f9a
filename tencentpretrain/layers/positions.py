"""Position signals that act inside attention. Shapes: n heads of width d, Q queries, K keys."""

import math

import torch
from torch import Tensor, nn

_ROTARY_BASE = 10000
_LARGEST_DISTINCT_DISTANCE = 128


def rotary_turns(positions: Tensor, head_size: int) -> Tensor:
    """[T] -> [T, 1, d / 2] complex numbers of length one."""
    frequencies = _ROTARY_BASE ** (-torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[:, None, None] * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def rotate(heads: Tensor, turns: Tensor) -> Tensor:
    """Turn each adjacent pair of [T, n, d], which is Meta's layout and not Hugging Face's."""
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)


def alibi_bias(heads_num: int, length: int, device: torch.device) -> Tensor:
    """[n, Q, K]. Counting from the query shifts each row by a constant, and keeps near keys exact in 16 bits."""
    power = 1 << (heads_num.bit_length() - 1)
    exponents = [8 * (head + 1) / power for head in range(power)]
    exponents += [4 * (2 * head + 1) / power for head in range(heads_num - power)]
    return 2 ** -torch.tensor(exponents, device=device)[:, None, None] * _distances(length, device)


class RelativePositionBias(nn.Module):
    """T5's learned bias: near distances have a bucket each, far ones share on a logarithmic scale."""

    def __init__(self, buckets_num: int, heads_num: int, bidirectional: bool) -> None:
        super().__init__()
        self.bidirectional = bidirectional
        self.relative_attention_bias = nn.Embedding(buckets_num, heads_num)

    def forward(self, length: int, device: torch.device) -> Tensor:
        """[n, Q, K]"""
        signed = _distances(length, device)
        buckets_num = self.relative_attention_bias.num_embeddings // (2 if self.bidirectional else 1)
        distance = signed.abs() if self.bidirectional else (-signed).clamp(min=0)
        exact = buckets_num // 2
        scaled = (distance.clamp(min=exact) / exact).log() / math.log(_LARGEST_DISTINCT_DISTANCE / exact)
        far = (exact + (scaled * (buckets_num - exact)).long()).clamp(max=buckets_num - 1)
        bucket = torch.where(distance < exact, distance, far)
        if self.bidirectional:
            bucket = bucket + buckets_num * (signed > 0)
        return self.relative_attention_bias(bucket).permute(2, 0, 1)


def _distances(length: int, device: torch.device) -> Tensor:
    """[Q, K]: key position minus query position."""
    positions = torch.arange(length, device=device)
    return positions - positions[:, None]
