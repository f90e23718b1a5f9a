"""The parts of a text embedding."""

import math

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


class WordEmbedding(nn.Module):
    """Learns a vector for each token of the vocabulary."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.require("emb_size")
        self.embedding = nn.Embedding(config.require("vocab_size"), size)
        self.scale = math.sqrt(size) if config.scale_embedding or "sinusoidalpos" in config.embedding else None

    def forward(self, stream: Stream) -> Tensor:
        """Look the ids up as [T, E], scaled if the config asks for it."""
        vectors = self.embedding(stream.ids)
        return vectors if self.scale is None else vectors * self.scale


class PosEmbedding(nn.Module):
    """Learns a vector for each position, up to a fixed length."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        rows = config.max_seq_length
        if "speech" in config.embedding:
            rows = max(rows, config.max_audio_frames)
        self.embedding = nn.Embedding(rows, config.require("emb_size"))

    def forward(self, stream: Stream) -> Tensor:
        """Look the positions up as [T, E], refusing a sequence that is longer than the table."""
        if stream.layout.longest > (rows := self.embedding.num_embeddings):
            raise InputError(f"a sequence of {stream.layout.longest} tokens is above the model's max_seq_length {rows}")
        return self.embedding(stream.layout.positions)


class SegEmbedding(nn.Module):
    """Learns a vector for each segment, which BERT calls a token type."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1 + config.segments_num, config.require("emb_size"))  # Row 0 is the padding's.

    def forward(self, stream: Stream) -> Tensor:
        """Look the segments up as [T, E]; those past the table share its last row."""
        return self.embedding(stream.segments.clamp(max=self.embedding.num_embeddings - 1))


class SinusoidalPosEmbedding(nn.Module):
    """Computes the original's table, quirks included, on demand, so that no length is too long."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size: int = config.require("emb_size")
        self.pad_id = config.pad_id
        self.axis = -2 if "speech" in config.embedding else -1  # Speech models have all sines, then all cosines.

    def forward(self, stream: Stream) -> Tensor:
        """Return the positions' vectors as [T, E], with zeros for any padding."""
        return self.at(stream.layout.positions) * (stream.segments > 0)[:, None]

    def at(self, positions: Tensor) -> Tensor:
        """Compute the table's row for each of these positions."""
        half, rows = self.size // 2, positions[:, None] + 2  # Position t takes row t + 2.
        angles = rows * (torch.arange(half, device=rows.device) * (-math.log(10000) / max(1, half - 1))).exp()
        vectors = torch.stack([angles.sin(), angles.cos()], dim=self.axis).flatten(1) * (rows != self.pad_id)
        return nn.functional.pad(vectors, (0, self.size % 2))
