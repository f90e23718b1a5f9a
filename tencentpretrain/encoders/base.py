"""What the model asks of an encoder."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.errors import InputError


class Encoder(nn.Module, ABC):
    """Turns the embeddings of a stream into states that know their context."""

    reads_padding = False
    """Whether its output depends on the padding. If so, the stream that it gets has the padding spelled out."""
    sight: str | None = None
    """What a token's state depends on: the name of a mask, or `two_way`. Objectives check it unless it is None."""

    @abstractmethod
    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        """Map [T, E] to [rows, H]; None is all rows. Nobody reads the others, so work on them may be skipped."""

    def check_pooling(self, pooling: str) -> None:
        """Refuse a pooling whose vector would not depend on the text."""
        if pooling == "first" and self.sight == "causal":
            raise InputError("this encoder reads left to right, so its first token sees no text; pass --pooling last")
