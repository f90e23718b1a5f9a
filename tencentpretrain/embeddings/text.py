"""The parts of a text embedding."""

import math

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


class WordEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.require("emb_size")
        self.embedding = nn.Embedding(config.require("vocab_size"), size)
        self.scale = math.sqrt(size) if config.scale_embedding or "sinusoidalpos" in config.embedding else None

    def forward(self, stream: Stream) -> Tensor:
        vectors = self.embedding(stream.ids)
        return vectors if self.scale is None else vectors * self.scale


class PosEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        rows = max(config.max_seq_length, config.max_audio_frames * ("speech" in config.embedding))
        self.embedding = nn.Embedding(rows, config.require("emb_size"))

    def forward(self, stream: Stream) -> Tensor:
        if stream.layout.longest > (rows := self.embedding.num_embeddings):
            raise InputError(f"a sequence of {stream.layout.longest} tokens is above the model's max_seq_length {rows}")
        return self.embedding(stream.layout.positions)


class SegEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1 + config.segments_num, config.require("emb_size"))  # Row 0 is the padding's.

    def forward(self, stream: Stream) -> Tensor:
        return self.embedding(stream.segments.clamp(max=self.embedding.num_embeddings - 1))


class SinusoidalPosEmbedding(nn.Module):
    """The original's table, quirks included, computed on demand so that no length is too long."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size: int = config.require("emb_size")
        self.pad_id = config.pad_id
        self.axis = -2 if "speech" in config.embedding else -1  # Speech models have all sines, then all cosines.

    def forward(self, stream: Stream) -> Tensor:
        return self.at(stream.layout.positions) * (stream.segments > 0)[:, None]

    def at(self, positions: Tensor) -> Tensor:
        half, rows = self.size // 2, positions[:, None] + 2  # Position t takes row t + 2.
        angles = rows * (torch.arange(half, device=rows.device) * (-math.log(10000) / max(1, half - 1))).exp()
        vectors = torch.stack([angles.sin(), angles.cos()], dim=self.axis).flatten(1) * (rows != self.pad_id)
        return nn.functional.pad(vectors, (0, self.size % 2))
