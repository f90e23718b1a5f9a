"""Direct preference optimisation. The reference is the starting model, whose scores are taken once."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tencentpretrain.batch import Batch, Metrics, Terms, metrics_of
from tencentpretrain.chat.messages import NESTED_COLUMNS, PROMPT_COLUMNS, preference_of
from tencentpretrain.config.chat import DpoConfig
from tencentpretrain.config.settings import Source
from tencentpretrain.data.example import Answers, Example, draw
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets.preference import MARGIN_UNIT, margins_of, preference_terms
from tencentpretrain.tasks.base import Cells, Item, Result
from tencentpretrain.tasks.chat import ChatTask, example_of, opening_of

logger = logging.getLogger(__name__)


class DpoTask(ChatTask):
    """An example is a pair. Its label `dpo` holds the reference's two losses, and `answers` the two lengths."""

    name = "dpo"
    other_metrics = ("acc", "margin")

    def __init__(self, source: ModelSource, training: bool) -> None:
        if source.checkpoint is None:
            raise InputError("dpo needs a --pretrained_model_path, which is also its reference")
        if source.settings.is_given("label_smoothing"):
            raise InputError("dpo compares log-probabilities, which label_smoothing would distort")
        if not source.is_resumed:  # The reference's scores have no noise, so the model's should have none.
            source.settings.add(Source.DERIVED, {"dropout": 0.0, "lora_dropout": 0.0, "label_smoothing": None}, "")
        super().__init__(source, training)
        self.beta = self.group(DpoConfig).dpo_beta

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return read_table(path, ["chosen", "rejected"], PROMPT_COLUMNS, tally, self.reading, nested=NESTED_COLUMNS)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        chosen, rejected, shared = preference_of(cells)
        whole = [self.template.transcripts(side, shared) for side in (chosen, rejected)]
        if whole[0] == whole[1]:
            raise InputError("chosen and rejected are the same, as this model reads them")
        kept, notes = [self.fitting(side, tally) for side in whole], {"opening": opening_of(chosen)}
        if not all(kept) or kept[0] == kept[1]:
            tally.dropped += 1
            return Item(notes, [])
        tally.truncated += any(self.is_cut(one) for side in whole for one in side)
        example = example_of(kept[0] + kept[1])
        lengths = [sum(sum(one.learned[1:]) for one in side) for side in kept]
        example.labels["answers"] = Answers(np.zeros(1, np.int64), np.array([lengths]))
        example.labels["dpo"] = Answers.of_numbers([0, 0])
        return Item(notes, [example])

    def answer_lengths(self, example: Example) -> list[int]:
        return example.labels["answers"].values[0].tolist()

    def start_splits(self) -> Sequence[str]:
        return ("train", "dev", "test")

    def take_start(self, item: Item, outputs: Sequence[Any]) -> None:
        for example, losses in zip(item.examples, outputs, strict=True):
            draw(example, None).labels["dpo"] = Answers.of_numbers(losses)

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        lengths, reference = batch.labels["answers"].values, batch.labels["dpo"].values
        criterion = functools.partial(preference_terms, lengths=lengths, reference=reference, beta=self.beta)
        return model(dataclasses.replace(batch, criterion=criterion))

    def training_metrics(self, terms: Terms) -> Metrics:
        term = terms["dpo"]
        return metrics_of(terms) | {"margin": term.correct[1].item() * MARGIN_UNIT / max(1, term.count)}

    def score(self, results: Sequence[Result]) -> Metrics:
        losses = torch.tensor([output for result in results for output in result.outputs])
        references = [draw(one, None).labels["dpo"].values for result in results for one in result.item.examples]
        margins = margins_of(losses, torch.from_numpy(np.concatenate(references)), self.beta)
        loss, acc, margin = (one.mean().item() for one in (-F.logsigmoid(margins), (margins > 0).float(), margins))
        logger.info("Preferences: loss %.4f, acc %.4f, margin %.4f", loss, acc, margin)
        return {"loss": loss, "acc": acc, "margin": margin}
