"""A stored model, ready to run, and the lines to run it on."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.batch import Batch
from tencentpretrain.config.data import EncodingConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import LoadConfig
from tencentpretrain.data.example import Example, collate, in_groups
from tencentpretrain.data.header import even_header, is_named_a_table
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_list import is_json_list
from tencentpretrain.files.text import TextFile
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer, no_text_tokenizer
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.model import Model
from tencentpretrain.runtime.hardware import inference_hardware
from tencentpretrain.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_CPU_BATCH_TOKENS = 1024  # More would push the activations out of the caches.


class StoredModel:
    """Opening checks the files; `load` then builds the model with the heads that the command needs."""

    model: Model
    config: LoadConfig
    """It is built by `load`, since a sentence model adds its own seq_length until then."""

    def __init__(self, settings: Settings, chooses_tokenizer: bool = True) -> None:
        self.settings, self.source = settings, ModelSource.trained(settings, "load_model_path")
        if chooses_tokenizer and self.source.described.reads_only_patches:
            self.tokenizer = no_text_tokenizer(settings)
        elif chooses_tokenizer:
            self.tokenizer = choose_tokenizer(settings, [self.source.stored])
        config = settings.build(LoadConfig)
        self.name, self.hardware = str(config.load_model_path), inference_hardware(config.precision)

    def load(
        self,
        targets: Sequence[str],
        tgt_tokenizer: Tokenizer | None = None,
        towers: bool = False,
        reads: Sequence[str] = ("text",),
        **decided: Any,
    ) -> Model:
        """Build the model with the heads `targets`, for the kinds of input in `reads`, and move it to the device."""
        self.settings.mark_needless(["target"], "this command chooses its own head")
        self.settings.mark_needless(["dropout"], "nothing is trained")
        if towers and len(reads) == 1:
            decided |= choose_towers(self.source)
        elif not towers and self.source.described.encoder == "dual":
            raise InputError("this command has one input, but the dual encoder takes two")
        config = settle_model_config(self.source, self.tokenizer, tgt_tokenizer, target=tuple(targets), **decided)
        check_inputs(config, reads, "this command")
        self.model = trained_model(self.source, config).to(self.hardware.device)
        self.config = self.settings.build(LoadConfig)
        self.settings.log_needless()
        return self.model

    def batches(self, examples: Iterable[Example]) -> Iterator[Batch]:
        """Yield batches on the device, with prediction mode in force while the caller runs the model on each."""
        with self.hardware.predicting():
            for group in in_groups(examples, self.config.batch_size):
                yield self._batch_of(group)

    def predict(self, function: Callable[[Batch], Tensor], examples: Sequence[Example]) -> Tensor:
        """Return the row that `function` gives for each example, on the host. Examples of like length share a batch."""
        order = sorted(range(len(examples)), key=lambda at: -examples[at].tokens)
        groups, start = [], 0
        while start < len(order):
            size = self.config.batch_size
            if self.hardware.device.type == "cpu":
                size = min(size, max(1, _CPU_BATCH_TOKENS // examples[order[start]].tokens))
            groups.append([examples[at] for at in order[start : start + size]])
            start += size

        def run(group: list[Example]) -> Tensor:
            return function(self._batch_of(group)).cpu()

        oversized = sum(group[0].tokens > _CPU_BATCH_TOKENS for group in groups)
        with self.hardware.predicting():  # Side by side, each would take its memory at once.
            parts = list(map(run, groups[:oversized]))
        parts += self.hardware.predict_all(run, groups[oversized:])
        return torch.cat(parts)[torch.tensor(order).argsort()]

    def _batch_of(self, examples: Sequence[Example]) -> Batch:
        return collate(examples, self.config.seq_length).to(self.hardware.device)


def open_lines(path: str, settings: Settings, has_columns: bool = False) -> TextFile:
    """Open a file with a text per line, and warn if it looks like records, whose keys or header would pass for text."""
    file = settings.build(EncodingConfig).open(path)
    is_json = is_json_list(file) or file.head.lstrip().startswith('{"')
    if is_json or (not has_columns and (is_named_a_table(file) or even_header(file))):
        kind = "JSON" if is_json else "a table"
        logger.warning("%s: looks like %s, but this command reads every line whole, as one text", path, kind)
    return file


def read_lines(path: str, settings: Settings, has_columns: bool = False) -> list[tuple[str, str]]:
    """Return each line that is not blank, after its place for messages, such as `texts.txt:3`."""
    file = open_lines(path, settings, has_columns)
    lines = [(f"{path}:{number}", line) for number, line in file.lines() if line.strip()]
    if not lines:
        raise InputError(f"{path}: holds no text")
    return lines
