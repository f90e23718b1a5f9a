"""Run a fine-tuned model over a file. Rows stream through, so memory does not grow with it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

from tencentpretrain.config.data import EmptyRowsConfig
from tencentpretrain.config.run import PredictConfig
from tencentpretrain.data.example import Drawn, Example, collate, draw, in_groups
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.runtime.hardware import inference_hardware
from tencentpretrain.tasks import Task
from tencentpretrain.tasks.base import Item, Result

_SORTED_BATCHES = 8

Mode = Callable[[], AbstractContextManager[Any]]
"""Surrounds each batch, and so is not in force while a caller holds a result."""


class PredictedRow(NamedTuple):
    """A row of the input gives its cells in --keep_columns and, unless it was skipped, a result."""

    kept: list[Any]
    result: Result | None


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

    def rows_of(self, path: str) -> Iterator[PredictedRow]:
        """Yield a row for each row of the file, also for one that was skipped."""
        task, keep = self.task, self.task.group(PredictConfig).keep_columns
        tally = Tally(task.reading.skip_bad_rows, task.group(EmptyRowsConfig).empty_rows, dict(task.column_names), keep)
        items = tqdm(task.items(task.rows(path, tally), tally), unit="row", disable=None, leave=False)
        numbered, ahead = tee((tally.read, item) for item in items)

        def skipped(numbers: range) -> Iterator[PredictedRow]:
            return (PredictedRow(tally.kept.pop(number, [None] * len(keep)), None) for number in numbers)

        written = 0
        for (number, item), result in zip(
            numbered, task.observed(self.results(item for _, item in ahead)), strict=True
        ):
            yield from skipped(range(written + 1, number))
            yield PredictedRow(tally.kept.pop(number, []) or _own_cells(item, keep, path), result)
            written = number
        yield from skipped(range(written + 1, tally.read + 1))
        tally.log(path)


def _own_cells(item: Item, names: Sequence[str], path: str) -> list[Any]:
    """Folders, CoNLL and nested JSON have no columns but the task's."""
    if lacking := [name for name in names if name not in item.cells]:
        raise InputError(f"{path}: lacks the column {lacking[0]!r} of --keep_columns; it has: {', '.join(item.cells)}")
    return [item.cells[name] for name in names]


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
