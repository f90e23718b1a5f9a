"""Scoring a text or a pair with a real number."""

import logging
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Metrics, Terms
from tencentpretrain.data.example import Answers
from tencentpretrain.data.labels import LabelSet, parse_number
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.tasks.base import Cells, Result, Table
from tencentpretrain.tasks.classifier import ClassifierTask

logger = logging.getLogger(__name__)

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class RegressionTask(ClassifierTask):
    """Predicts a real number with a classifier's head of one output."""

    name = "regression"
    metric = "spearman"
    other_metrics = ("pearson",)
    problem_type = "regression"
    scorer = "scipy.stats"

    def find_labels(self, table: Table) -> LabelSet:
        with_commas = [row for row in table.rows if "," in row.cells["label"]]
        if with_commas and all(_THOUSANDS.fullmatch(row.cells["label"].strip()) for row in with_commas):
            place, cell = with_commas[0].place, with_commas[0].cells["label"]
            if any("." in row.cells["label"] for row in table.rows):
                raise InputError(f"{place}: {cell!r} has a comma, but other scores a decimal point; remove the commas")
            logger.warning("%s: the comma of %r is read as a decimal point", place, cell)
        return LabelSet(["score"])

    def new_labels(self, own: LabelSet, table: Table) -> LabelSet:
        return own

    def classes(self, cells: Cells) -> tuple[int, ...]:
        return ()

    def keeps_stored_head(self) -> bool:
        head, kind = self.source.tensors.get(self.class_layer), self.source.about.get("problem_type", self.problem_type)
        is_scorer = head is not None and len(head) == 1 and kind == self.problem_type  # Whatever its label is called.
        return is_scorer or super().keeps_stored_head()

    def answers(self, cells: Cells) -> dict[str, Answers]:
        return {"cls": Answers.of_numbers([parse_number(cells["label"])])}

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        errors = model(batch, predict=True)["cls"].float() - batch.labels["cls"].values
        return {"cls": LossTerm(errors.square().sum(), len(errors), (errors.abs() < 0.5).sum())}

    def decode(self, result: Result) -> float:
        score = result.outputs[0][0]
        has_sigmoid = self.source.about.get("has_sigmoid") and not self.training
        return (score.sigmoid() if has_sigmoid else score).item()

    def decode_with_scores(self, result: Result) -> Any:
        raise InputError("this model predicts a number, which is its score already; leave out scores")

    @property
    def label_names(self) -> None:
        return None

    def condense(self, cells: Cells, output: Tensor) -> Tensor:
        return output

    def score(self, results: Sequence[Result]) -> Metrics:
        predicted = list(map(self.decode, results))
        gold = [parse_number(result.item.cells["label"]) for result in results]
        loss = sum((one - other) ** 2 for one, other in zip(predicted, gold, strict=True)) / len(gold)
        return {"loss": loss, **correlations(predicted, gold)}


def correlations(predicted: Sequence[float], gold: Sequence[float]) -> Metrics:
    """Return Spearman's and Pearson's correlations, which count as 0 where one side is constant."""
    stats = import_extra("scipy.stats", "metrics", "Spearman's correlation")
    with warnings.catch_warnings(action="ignore"):
        found = [kind(predicted, gold)[0] if len(gold) > 1 else 0 for kind in (stats.spearmanr, stats.pearsonr)]
    spearman, pearson = (0.0 if math.isnan(value) else float(value) for value in found)
    logger.info("Spearman corr: %.4f", spearman)
    return {"spearman": spearman, "pearson": pearson}
