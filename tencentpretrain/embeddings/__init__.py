"""Embeddings: from a Stream to [T, E]."""

from tencentpretrain.embeddings.summed import DualEmbedding, Embedding, str2embedding

__all__ = ["DualEmbedding", "Embedding", "str2embedding"]
