"""Ranking the candidate answers to each question, with a classifier of pairs."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from tencentpretrain.batch import Metrics
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.errors import InputError
from tencentpretrain.tasks.base import Cells, Result, Table
from tencentpretrain.tasks.class_scores import Verdict, score_classes
from tencentpretrain.tasks.classifier import ClassifierTask

logger = logging.getLogger(__name__)


class DbqaTask(ClassifierTask):
    """Classifies pairs of a question and an answer, and is scored by how it ranks each question's answers."""

    name = "dbqa"
    metric = "mrr"
    other_metrics = ("acc", "f1")
    inputs = ("text_a", "text_b")
    optional_inputs = ()

    def label_columns(self, split: str) -> list[str]:
        return [*super().label_columns(split), "qid"]

    def family(self, cells: Cells) -> str:
        return cells["qid"].strip()

    def classes(self, cells: Cells) -> tuple[int, ...]:
        return ()

    def find_labels(self, table: Table) -> LabelSet:
        labels = super().find_labels(table)
        if len(labels) != 2 or labels.placed_in(LabelSet.numbered(2)) is None:
            raise InputError(
                f"{table.name}: has the labels {labels}, but 1 must mark the right answers and 0 the others"
            )
        return labels

    def condense(self, cells: Cells, output: Tensor) -> Tensor:
        return output  # There are only two logits, and ranking needs one.

    def score(self, results: Sequence[Result]) -> Metrics:
        questions, right = defaultdict(list), LabelSet(self.labels.names, by_value=True).number("1")
        for result in sorted(results, key=lambda result: -result.outputs[0][right].item()):
            questions[result.item.cells["qid"].strip()].append(self.labels.number(result.item.cells["label"]))
        # A question with no right answer counts as if it came after all the others.
        mrr = sum(1 / (1 + [*labels, right].index(right)) for labels in questions.values()) / len(questions)
        verdicts = [Verdict.of(outputs[0], self.labels.number(item.cells["label"])) for item, outputs in results]
        metrics = score_classes(self.labels, verdicts)
        logger.info("Mean Reciprocal Rank: %.4f", mrr)
        return metrics | {"mrr": mrr}
