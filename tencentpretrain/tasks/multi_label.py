"""Classification in which a text has any number of the labels."""

import ast
import functools
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Metrics, Terms
from tencentpretrain.data.example import Answers, Example, Text
from tencentpretrain.data.labels import LabelSet, collect_labels
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import ListCell, TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_unicode
from tencentpretrain.tasks.base import Cells, Item, Result, Table
from tencentpretrain.tasks.class_scores import ClassCounts, accuracy, each_class, macro_f1
from tencentpretrain.tasks.classifier import ClassifierTask

logger = logging.getLogger(__name__)

_ID = re.compile(r"0|[1-9][0-9]{0,8}")
_NUMBERS = re.compile(r"[\d.,;| ]*|\[[\d., ]*\]")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_QUOTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)+\]\s*")  # As JSON, Python or NumPy prints one.


class _Sets(NamedTuple):
    claimed: list[int]
    present: tuple[int, ...]
    loss: float


class MultiLabelTask(ClassifierTask):
    """Decides for each label by itself whether a text has it."""

    name = "classifier_multi_label"
    problem_type = "multi_label_classification"
    other_metrics = ("f1", "macro_f1")
    mean_f1 = "macro_f1"
    list_columns = ("label",)
    defers_examples = True  # Each has a number for every label.

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return self.rows(path, tally, ["label"])  # A text may have none.

    def find_labels(self, table: Table) -> LabelSet:
        labels = collect_labels(table.name, (name for row in table.rows for name in _names(row.cells["label"])))
        if not labels:
            raise InputError(f"{table.name}: no row has a label")
        if joined := [name for name in labels.names if ";" in name or "|" in name]:
            logger.warning("%s: %r counts as one label, since only commas separate labels", table.name, joined[0])
        if set(labels.names) <= {"0", "1"}:
            for place, cells in table.rows:
                if len(names := _names(cells["label"])) > len(set(names)):
                    raise InputError(f"{place}: has a 0 or 1 for every label; list only the labels that apply, as 0,2")
        return labels

    def new_labels(self, own: LabelSet, table: Table) -> LabelSet:
        """Return the classes of a new head. Ids keep their places even if some never occur, but codes have none."""
        if self.settings.is_given("labels_num"):
            count = self.source.described.require("labels_num")
        elif all(_ID.fullmatch(name) for name in own.names):
            count = int(own.names[-1]) + 1
            is_mostly_empty = count > 2 * len(own)
            if is_mostly_empty and count != len(self.source.tensors.get(self.class_layer, ())):
                return own
        else:
            return own
        return own.placed_in(LabelSet.numbered(count)) or own

    def encode(self, cells: Cells, tally: Tally) -> Item:
        if "label" not in cells:
            return super().encode(cells, tally)
        self.answers(cells)  # So that an unknown label is refused with its row.
        return Item(cells, [functools.partial(self._example, self.frame_row(cells, tally), cells)])

    def _example(self, text: Text, cells: Cells, _: np.random.Generator | None) -> Example:
        return Example({"src": text}, self.answers(cells))

    def labels_of(self, cells: Cells) -> tuple[int, ...]:
        return tuple(sorted(set(map(self.labels.number, _names(cells["label"])))))

    def answers(self, cells: Cells) -> dict[str, Answers]:
        present = np.zeros(len(self.labels), np.float32)
        present[[self.labels.number(name) for name in _names(cells["label"])]] = 1
        return {"cls": Answers.of_numbers(present)}

    def balanced_weights(self, sizes: Tensor, rows_num: int) -> Tensor:
        """Weigh the rows that have a label to count as much as those that lack it."""
        return (rows_num - sizes).clamp(min=1) / sizes.clamp(min=1)

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        logits, gold = model(batch, predict=True)["cls"].float(), batch.labels["cls"].values
        weights = None if self._class_weights is None else self._class_weights.to(logits)
        total = F.binary_cross_entropy_with_logits(logits, gold, reduction="sum", pos_weight=weights) / len(self.labels)
        return {"cls": LossTerm(total, len(gold), ((logits > 0) == gold).all(1).sum())}

    def decode(self, result: Result) -> list[str]:
        return [name for name, logit in zip(self.labels.names, result.outputs[0].tolist(), strict=True) if logit > 0]

    def condense(self, cells: Cells, output: Tensor) -> _Sets:
        loss = F.binary_cross_entropy_with_logits(output, torch.from_numpy(self.answers(cells)["cls"].values[0]))
        return _Sets((output > 0).nonzero()[:, 0].tolist(), self.labels_of(cells), loss.item())

    def score(self, results: Sequence[Result]) -> Metrics:
        rows: list[_Sets] = [result.outputs[0] for result in results]
        hits, claimed, present = Counter[int](), Counter[int](), Counter[int]()
        for row in rows:
            hits.update(set(row.claimed).intersection(row.present))
            claimed.update(row.claimed)
            present.update(row.present)
        classes = [ClassCounts(name, hits[at], claimed[at], present[at]) for at, name in enumerate(self.labels.names)]
        scores = {"loss": sum(row.loss for row in rows) / len(rows)}
        scores |= accuracy([tuple(row.claimed) == row.present for row in rows])
        scores |= {"f1": 2 * hits.total() / max(1, claimed.total() + present.total()), "macro_f1": macro_f1(classes)}
        return scores | each_class(classes)

    def label_cell(self, result: Result) -> str:
        names = self.decode(result)
        cell = ",".join(names)
        return cell if _names(cell) == names else json.dumps(names, ensure_ascii=False)  # A label may hold a comma.

    def chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


def _names(cell: str) -> list[str]:
    parts = cell.items if isinstance(cell, ListCell) else cell.split(",")
    if _NUMBERS.fullmatch(cell):
        parts = re.findall(r"[\d.]+", cell)
    elif not isinstance(cell, ListCell) and _QUOTED_LIST.fullmatch(cell):
        parts = list(map(_unquoted, _QUOTED.findall(cell)))
    return [name.strip() for name in parts if name.strip()]


def _unquoted(literal: str) -> str:
    """Read a string of JSON or of Python. One whose escapes are neither's is taken as it stands."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return as_unicode(json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        return literal[1:-1]
