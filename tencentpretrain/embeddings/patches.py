"""The parts that embed an image: a class token, then its patches row by row."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.embeddings.text import WordEmbedding
from tencentpretrain.errors import InputError


class PatchEmbedding(nn.Module):
    """Projects each square of pixels to a vector."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        size, side, channels = config.require("emb_size"), config.patch_size, config.channels_num
        height, width = config.image_height, config.image_width
        if height % side or width % side:
            raise InputError(f"patch_size {side} does not divide the image's sides, {height} and {width}")
        self.cls_emb = nn.Parameter(torch.zeros(1, 1, size))
        self.projection = nn.Conv2d(channels, size, side, side, bias=config.has_patch_bias)
        statistics = (config.image_mean, config.image_std) if "normalize" in config.image_preprocess else ((0,), (1,))
        # Grey takes the first colour's numbers, and an alpha channel the last's.
        self._statistics = torch.tensor([[*own, *own[-1:] * 3][:channels] for own in statistics], device="cpu")

    def forward(self, stream: Stream) -> Tensor:
        """Return [T, E], normalising the pixels first if they come as bytes."""
        config, pixels, weight = self.config, stream.media, self.projection.weight
        wanted = (config.channels_num, config.image_height, config.image_width)
        if pixels is None or pixels.shape[1:] != wanted:
            given = "text" if pixels is None else [*pixels.shape[1:]]
            raise InputError(f"this model reads images of shape {[*wanted]}, not {given}")
        if pixels.dtype == torch.uint8:
            self._statistics = self._statistics.to(pixels.device)
            mean, deviation = self._statistics[..., None, None]
            pixels = (pixels / 255 - mean) / deviation
        # Patches do not overlap, so the convolution is one product.
        side = config.patch_size
        patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        vectors = F.linear(patches.to(weight.dtype), weight.flatten(1), self.projection.bias)
        return torch.cat([self.cls_emb.expand(len(vectors), -1, -1), vectors], dim=1).flatten(0, 1)


class MaskedPatchEmbedding(PatchEmbedding):
    """A position whose id is not 0 is masked."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.mask_emb = nn.Parameter(torch.zeros(1, config.require("emb_size")))

    def forward(self, stream: Stream) -> Tensor:
        return torch.where(stream.ids[:, None] > 0, self.mask_emb, super().forward(stream))


class WordPatchEmbedding(nn.Module):
    """Each sequence is its text in segment 1, then its image in segment 2."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.language_embedding, self.vision_embedding = WordEmbedding(config), PatchEmbedding(config)

    def forward(self, stream: Stream) -> Tensor:
        """Return [T, E], in which the last rows of each sequence are its image."""
        patches, count = self.vision_embedding(stream), self.vision_embedding.config.patches_num
        rows = stream.layout.tensor((stream.layout.offsets[1:, None] + np.arange(-count, 0)).ravel())
        return self.language_embedding(stream).index_copy(0, rows, patches)
