"""The embeddings of a two-tower model."""

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.embeddings.summed import Embedding, build_embedding_norm
from tencentpretrain.errors import InputError
from tencentpretrain.layers.dropout import Dropout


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
