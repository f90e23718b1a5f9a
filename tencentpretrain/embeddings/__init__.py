"""Embeddings: from a Stream to [T, E]."""

from tencentpretrain.embeddings.dual import DualEmbedding
from tencentpretrain.embeddings.summed import Embedding, str2embedding

__all__ = ["DualEmbedding", "Embedding", "str2embedding"]
