"""Training a small image tokenizer, for beit and dalle."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.checkpoint import load_weights
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.tasks import TrainImageTokenizerConfig
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.media.images import image_text, open_image
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.targets.vq import NORM_GROUPS, VqTarget, vq_arguments
from tencentpretrain.tasks.base import Cells, Item, Result, Task

logger = logging.getLogger(__name__)


class ImageTokenizerTask(Task):
    """Learns to turn an image into codes and back. Its rows need no labels."""

    name = "image_tokenizer"
    target = "vq"
    metric = "loss"
    lower_is_better = True
    other_metrics = ("psnr",)
    inputs = ("path",)
    reads = ("patch",)

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return self.rows(path, tally)

    def about(self) -> CheckpointAbout:
        return {"task": self.name, "vq_arguments": vq_arguments(self.config)}

    def model_config(self, **decided: Any) -> ModelConfig:
        model, codes_num = self.source.described, self.group(TrainImageTokenizerConfig).image_vocab_size
        are_powers_of_2 = model.patch_size.bit_count() == 1 and codes_num.bit_count() == 1
        if not are_powers_of_2 or model.require("hidden_size") % NORM_GROUPS:
            raise InputError(
                f"patch_size and image_vocab_size must be powers of 2, and hidden_size a multiple of {NORM_GROUPS}"
            )
        if model.use_lora or self.group(ParallelConfig).enable_zero3:
            raise InputError("an image tokenizer is too small for LoRA or ZeRO stage 3")
        config = super().model_config(image_tokenizer={"image_vocab_size": codes_num}, **decided)
        if config.image_height % config.patch_size or config.image_width % config.patch_size:
            raise InputError(f"patch_size {config.patch_size} must divide the image's sides")
        return config

    def new_model(self, is_resumed: bool) -> Model:
        torch.manual_seed(self.group(TrainImageTokenizerConfig).seed)
        model = Model(self.config, nn.Identity(), nn.Identity(), None, None, {"vq": VqTarget(self.config)})
        if self.source.checkpoint is not None:
            load_weights(model, self.source.checkpoint)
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
        used = len({code for result in results for code in self.decode(result)})
        decibels = 10 * math.log10(4 / max(error, 1e-10))
        logger.info("PSNR: %.2f dB, with %d codes in use", decibels, used)
        return {"loss": error, "psnr": decibels, "codes": used}
