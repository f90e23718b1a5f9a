"""The head that trains an image tokenizer: diffusers' VQModel, on the squared error of its reconstructions.

A learned codebook of this size collapses onto a few codes unless it is nursed. So ours is a fixed grid, as in finite
scalar quantisation (Mentzer et al. 2023), and the encoder learns to use it.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.batch import Batch, LossTerm, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import import_extra
from tencentpretrain.targets.base import Read, Target

_COMMITMENT = 0.02  # Just enough to keep the encoder's outputs near the grid.
NORM_GROUPS = 8


def new_vq_model(arguments: Mapping[str, Any]) -> Any:
    """Build diffusers' VQModel from those of the arguments that the installed version knows."""
    model_class = import_extra("diffusers", "vision", "an image tokenizer").VQModel
    known = inspect.signature(model_class.__init__).parameters
    return model_class(**{name: value for name, value in arguments.items() if name in known})


class VqTarget(Target):
    """Holds the whole autoencoder, and so reads pixels instead of the model's states."""

    terms = ("vq",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.vq = new_vq_model(vq_arguments(config))
        codebook = self.vq.quantize.embedding.weight.requires_grad_(False)
        digits = torch.arange(len(codebook))[:, None] >> 2 * torch.arange(codebook.shape[1]) & 3
        codebook.copy_((digits - digits.float().mean(0)) / 2)

    def reads(self, batch: Batch) -> list[Read]:
        return []

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        """Return each image's squared error, that of its latents, and its codes."""
        pixels = batch.streams["src"].media
        assert pixels is not None
        pixels = (pixels / 127.5 - 1).to(self.vq.dtype)
        latents = self.vq.encode(pixels).latents
        quantized, _, (_, _, codes) = self.vq.quantize(latents.to(self.vq.dtype))
        restored = self.vq.decode(quantized, force_not_quantize=True).sample
        error = (restored - pixels).float().square().mean((1, 2, 3))
        drift = (latents - quantized.detach()).float().square().mean((1, 2, 3))
        return {"error": error, "drift": drift, "codes": codes.view(len(pixels), -1)}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        error, drift, _ = self.logits(batch, states).values()
        return {"vq": LossTerm((error + _COMMITMENT * drift).sum(), len(error), error.new_zeros((), dtype=torch.long))}


def vq_arguments(config: ModelConfig) -> dict[str, Any]:
    """Describe a VQModel with a level per halving of the image, twice as wide after the first."""
    size = config.require("image_tokenizer")["image_vocab_size"]
    levels, width = config.patch_size.bit_length(), config.require("hidden_size")
    return {
        "in_channels": config.channels_num,
        "out_channels": config.channels_num,
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": [width * min(2, 1 + level) for level in range(levels)],
        "layers_per_block": config.require("layers_num"),
        "latent_channels": size.bit_length() // 2,
        "num_vq_embeddings": size,
        "norm_num_groups": NORM_GROUPS,
        "mid_block_add_attention": False,
    }
