"""Training a small image tokenizer: diffusers' VQModel, on the squared error of its reconstructions.

A learned codebook of this size collapses onto a few codes unless it is nursed. So ours is a fixed grid, as in finite
scalar quantisation (Mentzer et al. 2023), and the encoder learns to use it.
"""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms
from tencentpretrain.checkpoint import load_weights
from tencentpretrain.checkpoint.image_tokenizer import new_vq_model
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.media.images import image_text, open_image
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.targets import Read, Target, str2target
from tencentpretrain.tasks.base import Cells, Item, Result, Task
from tencentpretrain.training.meter import Metrics

logger = logging.getLogger(__name__)

_COMMITMENT = 0.02  # Just enough to keep the encoder's outputs near the grid.
_NORM_GROUPS = 8


class VqTarget(Target):
    terms = ("vq",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.vq = new_vq_model(_arguments(config))
        codebook = self.vq.quantize.embedding.weight.requires_grad_(False)
        digits = torch.arange(len(codebook))[:, None] >> 2 * torch.arange(codebook.shape[1]) & 3
        codebook.copy_((digits - digits.float().mean(0)) / 2)

    def reads(self, batch: Batch) -> list[Read]:
        return []

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        """Per image: its squared error, that of its latents, and its codes."""
        pixels = batch.streams["src"].media
        assert pixels is not None
        pixels = (pixels / 127.5 - 1).to(self.vq.dtype)
        latents = self.vq.encode(pixels).latents
        quantized, _, (_, _, codes) = self.vq.quantize(latents.to(self.vq.dtype))
        restored = self.vq.decode(quantized, force_not_quantize=True).sample
        error, drift = (
            (one - other).float().square().mean((1, 2, 3))
            for one, other in ((restored, pixels), (latents, quantized.detach()))
        )
        return {"error": error, "drift": drift, "codes": codes.view(len(pixels), -1)}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        error, drift, _ = self.logits(batch, states).values()
        return {"vq": LossTerm((error + _COMMITMENT * drift).sum(), len(error), error.new_zeros((), dtype=torch.long))}


str2target["vq"] = VqTarget


class ImageTokenizerTask(Task):
    name = "image_tokenizer"
    target = "vq"
    metric = "loss"
    lower_is_better = True
    inputs = ("path",)
    reads = ("patch",)

    def labelled_rows(self, path: str, split: str, tally: Tally) -> Iterator[TableRow]:
        return self.rows(path, tally)

    def about(self) -> dict[str, Any]:
        return {"task": self.name, "vq_arguments": _arguments(self.config)}

    def model_config(self, **decided: Any) -> ModelConfig:
        settings = self.settings
        codes = {"image_vocab_size": settings["image_vocab_size"]}
        if (
            any(number & (number - 1) for number in (settings["patch_size"], *codes.values()))
            or settings["hidden_size"] % _NORM_GROUPS
        ):
            raise InputError(
                f"patch_size and image_vocab_size must be powers of 2, and hidden_size a multiple of {_NORM_GROUPS}"
            )
        if settings["use_lora"] or settings["enable_zero3"]:
            raise InputError("an image tokenizer is too small for LoRA or ZeRO stage 3")
        config = super().model_config(image_tokenizer=codes, **decided)
        if config.image_height % config.patch_size or config.image_width % config.patch_size:
            raise InputError(f"patch_size {config.patch_size} must divide the image's sides")
        return config

    def new_model(self, is_resumed: bool) -> Model:
        torch.manual_seed(self.settings["seed"])
        model = Model(self.config, nn.Identity(), nn.Identity(), None, None, {"vq": VqTarget(self.config)})
        if self.start.checkpoint is not None:
            load_weights(model, self.start.checkpoint)
        return model

    def encode(self, cells: Cells, tally: Tally) -> Item:
        open_image(cells["path"])
        return Item(cells, [functools.partial(self._example, cells["path"])])

    def _example(self, path: str, rng: np.random.Generator | None) -> Example:
        return Example({"src": image_text(path, self.config, rng)}, {"vq": Answers.of_sequence(0)})

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        outputs = self.logits(model, batch)
        return list(zip(outputs["error"].tolist(), outputs["codes"].long().tolist(), strict=True))

    def decode(self, result: Result) -> list[int]:
        return result.outputs[0][1]

    def score(self, results: Sequence[Result]) -> Metrics:
        error = sum(result.outputs[0][0] for result in results) / len(results)
        used, decibels = (
            len({code for result in results for code in self.decode(result)}),
            10 * math.log10(4 / max(error, 1e-10)),
        )
        logger.info("PSNR: %.2f dB, with %d codes in use", decibels, used)
        return {"loss": error, "psnr": decibels, "codes": used}


def _arguments(config: ModelConfig) -> dict[str, Any]:
    """A level per halving of the image, twice as wide after the first."""
    size, levels, width = (
        config.require("image_tokenizer")["image_vocab_size"],
        config.patch_size.bit_length(),
        config.require("hidden_size"),
    )
    return {
        "in_channels": config.channels_num,
        "out_channels": config.channels_num,
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": [width * min(2, 1 + level) for level in range(levels)],
        "layers_per_block": config.require("layers_num"),
        "latent_channels": size.bit_length() // 2,
        "num_vq_embeddings": size,
        "norm_num_groups": _NORM_GROUPS,
        "mid_block_add_attention": False,
    }
