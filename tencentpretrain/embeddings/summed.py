"""An embedding is the sum of its parts, then a norm and dropout."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.embeddings.patches import MaskedPatchEmbedding, PatchEmbedding, WordPatchEmbedding
from tencentpretrain.embeddings.speech import SpeechEmbedding
from tencentpretrain.embeddings.text import PosEmbedding, SegEmbedding, SinusoidalPosEmbedding, WordEmbedding
from tencentpretrain.errors import InputError
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.norms import build_outer_norm
from tencentpretrain.registry import Registry

str2embedding: Registry[Callable[[ModelConfig], nn.Module]] = Registry(
    "embedding",
    {
        "word": WordEmbedding,
        "pos": PosEmbedding,
        "seg": SegEmbedding,
        "sinusoidalpos": SinusoidalPosEmbedding,
        "patch": PatchEmbedding,
        "masked_patch": MaskedPatchEmbedding,
        "word_patch": WordPatchEmbedding,
        "speech": SpeechEmbedding,
    },
)


def build_embedding_norm(config: ModelConfig) -> nn.Module:
    """Build the norm that follows an embedding, or an identity if the config removes it."""
    return nn.Identity() if config.remove_embedding_layernorm else build_outer_norm(config, config.require("emb_size"))


class Embedding(nn.Module):
    """Adds up the parts that `parts` names in `str2embedding`."""

    def __init__(self, config: ModelConfig, parts: Sequence[str]) -> None:
        super().__init__()
        self.parts = tuple(parts)
        self.layer_norm = build_embedding_norm(config)
        for name in parts:
            self.add_module(name, str2embedding[name](config))
        self.dropout = Dropout(config.dropout)

    @property
    def word_table(self) -> nn.Embedding | None:
        """Return the table that other layers may be tied to, or None if no part embeds words."""
        return next((module.embedding for module in self.modules() if isinstance(module, WordEmbedding)), None)

    def forward(self, stream: Stream) -> Tensor:
        """Return the sum of the parts as [T, E], after the norm and dropout."""
        parts = [self.get_submodule(name)(stream) for name in self.parts]
        # A computed part is fp32 even where the weights are narrower.
        narrowest = min((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        total = functools.reduce(torch.add, parts).to(narrowest)
        return self.dropout(self.layer_norm(total))


class DualEmbedding(nn.Module):
    """Each side is a whole embedding, then a second norm and dropout: trained weights rely on the repeat."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if len(config.embedding) > 1:
            raise InputError(f"dual must be the only embedding part, not one of {list(config.embedding)}")
        self.dual = nn.ModuleDict()
        for index in (0, 1):
            side = config.side(index)
            is_shared = index == 1 and config.tie_weights
            self.dual[f"embedding_{index}"] = self.dual["embedding_0"] if is_shared else Embedding(side, side.embedding)
            norm = nn.Identity() if config.remove_dual_layernorm else build_embedding_norm(side)
            self.dual[f"stream_{index}_layer_norm"] = norm
        self.dropout = Dropout(0 if config.remove_dual_layernorm else config.dropout)

    def forward(self, stream: Stream, side: int) -> Tensor:
        """Embed the stream as [T, E] for tower 0 or 1."""
        return self.dropout(self.dual[f"stream_{side}_layer_norm"](self.dual[f"embedding_{side}"](stream)))
