"""What the model asks of an encoder."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.errors import InputError


class Encoder(nn.Module, ABC):
    reads_padding = False
    """Whether its output depends on the padding. If so, the stream that it gets has the padding spelled out."""
    sight: str | None = None
    """What a token's state depends on: the name of a mask, or `two_way`. Objectives check it unless it is None."""

    @abstractmethod
    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        """[T, E] -> [rows, H]. Nobody reads the other rows, so an encoder may skip work on them; None is all."""

    def check_pooling(self, pooling: str) -> None:
        if pooling == "first" and self.sight == "causal":
            raise InputError("this encoder reads left to right, so its first token sees no text; pass --pooling last")
