"""A stored model, ready to run, and the lines to run it on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tencentpretrain.batch import Batch
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Example, collate, in_groups
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.files.text import TextFile
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.model import Model
from tencentpretrain.runtime.hardware import inference_hardware
from tencentpretrain.tokenizers import Tokenizer


class StoredModel:
    """Opening checks the files; `load` then builds the model with the heads that the command needs."""

    model: Model

    def __init__(self, settings: Settings, chooses_tokenizer: bool = True) -> None:
        self.settings, self.source = settings, ModelSource.trained(settings, "load_model_path")
        if chooses_tokenizer:
            self.tokenizer = choose_tokenizer(settings, [self.source.stored])
        self.hardware = inference_hardware(settings["precision"])
        if "prediction_path" in settings:
            check_output(settings["prediction_path"], settings.inputs_besides("prediction_path"))

    def load(
        self,
        targets: Sequence[str],
        tgt_tokenizer: Tokenizer | None = None,
        towers: bool = False,
        reads: Sequence[str] = ("text",),
        **decided: Any,
    ) -> Model:
        settings = self.settings
        settings.mark_needless(["target"], "this command chooses its own head")
        settings.mark_needless(["dropout"], "nothing is trained")
        if towers:
            decided |= choose_towers(self.source) if len(reads) == 1 else {}
        elif settings["encoder"] == "dual":
            raise InputError("this command has one input, but the dual encoder takes two")
        config = settle_model_config(self.source, self.tokenizer, tgt_tokenizer, target=tuple(targets), **decided)
        check_inputs(config, reads, "this command")
        self.model = trained_model(self.source, config).to(self.hardware.device)
        settings.log_needless()
        return self.model

    def lines(self) -> list[tuple[int, str]]:
        """Of --test_path, without the blank ones."""
        path = self.settings["test_path"]
        return numbered_lines(path, self.settings["encoding"])

    def batches(self, examples: Iterable[Example]) -> Iterator[Batch]:
        """The model may be run on each batch as it comes."""
        with self.hardware.predicting():
            for group in in_groups(examples, self.settings["batch_size"]):
                yield collate(group, self.settings["seq_length"]).to(self.hardware.device)


def numbered_lines(path: str, encoding: str | None) -> list[tuple[int, str]]:
    lines = [(number, line) for number, line in TextFile(path, encoding).lines() if line.strip()]
    if not lines:
        raise InputError(f"{path}: holds no text")
    return lines
