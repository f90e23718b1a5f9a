"""Run a fine-tuned model over a file. Rows stream through, so memory does not grow with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice, tee
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tencentpretrain.config.data import EmptyRowsConfig
from tencentpretrain.data.example import Drawn, Example, collate, draw, in_groups
from tencentpretrain.data.tally import Tally
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.runtime.hardware import inference_hardware
from tencentpretrain.tasks import Task
from tencentpretrain.tasks.base import Item, Result

_SORTED_BATCHES = 8

Mode = Callable[[], AbstractContextManager[Any]]
"""Surrounds each batch, and so is not in force while a caller holds a result."""


class Predictor:
    """A predictor runs a fine-tuned model with the tokenizer and labels that it was trained on."""

    def __init__(self, task_class: type[Task], source: ModelSource) -> None:
        self.task = task = task_class(source, training=False)
        task.restore()
        self._hardware = inference_hardware(task.running.precision)
        self._model = trained_model(source, task.config).to(self._hardware.device)
        task.settings.mark_needless(["dropout"], "prediction has no dropout")
        task.settings.log_needless()

    def results(self, items: Iterable[Item]) -> Iterator[Result]:
        """Yield a result per item, in their order."""
        items, ahead = tee(items)
        examples = chain.from_iterable(item.examples for item in ahead)
        outputs = run_examples(self.task, self._model, examples, self._hardware.device, self._hardware.predicting)
        return with_outputs(items, outputs)

    def rows_of(self, path: str) -> Iterator[Result | None]:
        """Yield a result per row of the file, and None for a row that was skipped."""
        tally = Tally(self.task.reading.skip_bad_rows, self.task.group(EmptyRowsConfig).empty_rows)
        items = tqdm(self.task.items(self.task.rows(path, tally), tally), unit="row", disable=None, leave=False)
        numbered, ahead = tee((tally.read, item) for item in items)
        written = 0
        for (number, _), result in zip(numbered, self.results(item for _, item in ahead), strict=True):
            yield from [None] * (number - 1 - written)
            yield result
            written = number
        yield from [None] * (tally.read - written)
        tally.log(path)


def with_outputs(items: Iterable[Item], outputs: Iterator[Any]) -> Iterator[Result]:
    """Give each item as many of the outputs, in order, as it has examples."""
    return (Result(item, list(islice(outputs, len(item.examples)))) for item in items)


def run_examples(
    task: Task, model: nn.Module, examples: Iterable[Drawn], device: torch.device, mode: Mode
) -> Iterator[Any]:
    """Yield an output per example, in their order. Within a window, those of like length share a batch."""
    batch_size = task.running.batch_size
    for window in in_groups((draw(example, None) for example in examples), _SORTED_BATCHES * batch_size):
        outputs: dict[int, Any] = {}
        for members in in_groups(_by_length(window), batch_size):
            group = [window[number] for number in members]
            with mode():
                outputs |= zip(members, task.run(model, collate(group, task.seq_length).to(device), group), strict=True)
        yield from (outputs[number] for number in range(len(window)))


def _by_length(examples: Sequence[Example]) -> list[int]:
    lengths = [max(len(text.ids) for text in example.texts(next(iter(example.streams)))) for example in examples]
    return sorted(range(len(examples)), key=lengths.__getitem__, reverse=True)
