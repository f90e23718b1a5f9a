"""Classification in which a text has any number of the labels."""

import re
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Metrics, Terms
from tencentpretrain.data.example import Answers
from tencentpretrain.data.labels import LabelSet, collect_labels
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import ListCell, TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.tasks.base import Cells, Result, Table
from tencentpretrain.tasks.classifier import ClassifierTask, accuracy

_ID = re.compile(r"0|[1-9][0-9]{0,8}")
_NUMBERS = re.compile(r"[\d.,;| ]*|\[[\d., ]*\]")


class MultiLabelTask(ClassifierTask):
    """Decides for each label by itself whether a text has it."""

    name = "classifier_multi_label"
    problem_type = "multi_label_classification"
    list_columns = ("label",)

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return self.rows(path, tally, ["label"])  # A text may have none.

    def find_labels(self, table: Table) -> LabelSet:
        labels = collect_labels(table.name, (name for row in table.rows for name in _names(row.cells["label"])))
        if not labels:
            raise InputError(f"{table.name}: no row has a label")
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

    def answers(self, cells: Cells) -> dict[str, Answers]:
        present = set(map(self.labels.number, _names(cells["label"])))
        return {"cls": Answers.of_numbers([number in present for number in range(len(self.labels))])}

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        logits, gold = model(batch, predict=True)["cls"].float(), batch.labels["cls"].values
        total = F.binary_cross_entropy_with_logits(logits, gold, reduction="sum") / len(self.labels)
        return {"cls": LossTerm(total, len(gold), ((logits > 0) == gold).all(1).sum())}

    def decode(self, result: Result) -> list[str]:
        return [name for name, logit in zip(self.labels.names, result.outputs[0].tolist(), strict=True) if logit > 0]

    def score(self, results: Sequence[Result]) -> Metrics:
        logits = torch.stack([result.outputs[0] for result in results])
        gold = torch.cat([torch.from_numpy(self.answers(result.item.cells)["cls"].values) for result in results])
        micro_f1 = 2 * ((logits > 0) * gold).sum() / ((logits > 0) + gold).sum().clamp(min=1)
        exact = accuracy(((logits > 0) == gold).all(1).tolist())
        return {"loss": F.binary_cross_entropy_with_logits(logits, gold).item(), **exact, "f1": micro_f1.item()}

    def label_cell(self, result: Result) -> str:
        return ",".join(self.decode(result))

    def chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()


def _names(cell: str) -> list[str]:
    parts = cell.items if isinstance(cell, ListCell) else cell.split(",")
    if _NUMBERS.fullmatch(cell):
        parts = re.findall(r"[\d.]+", cell)
    return [name.strip() for name in parts if name.strip()]
