"""Scores of a task that has classes: of all rows, and of each class."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tencentpretrain.batch import Metrics
from tencentpretrain.data.labels import LabelSet

logger = logging.getLogger(__name__)

_LARGEST_PRINTED_MATRIX = 30
_MOST_RECORDED_CLASSES = 256


class Verdict(NamedTuple):
    """Scoring keeps this of a row, since the logits of all rows would grow with the square of the classes."""

    predicted: int
    gold: int
    loss: float

    @classmethod
    def of(cls, logits: Tensor, gold: int) -> "Verdict":
        """Judge one row's logits."""
        return cls(int(logits.argmax()), gold, -logits.log_softmax(0)[gold].item())


class ClassCounts(NamedTuple):
    """Says how often one class was rightly predicted, predicted at all, and true."""

    label: str
    hits: int
    claimed: int
    present: int

    @property
    def scores(self) -> Metrics:
        """A share of nothing is 0."""
        shares = {"precision": self.hits / max(1, self.claimed), "recall": self.hits / max(1, self.present)}
        return shares | {"f1": 2 * self.hits / max(1, self.claimed + self.present), "support": self.present}


def each_class(classes: Iterable[ClassCounts]) -> Metrics:
    """Return the scores of the classes that occur, under names such as `recall/spam`, unless they are too many."""
    occurring = [one for one in classes if one.claimed or one.present]
    if len(occurring) > _MOST_RECORDED_CLASSES:
        logger.info(
            "The scores of more than %d classes would swamp the metrics file, so it gets none", _MOST_RECORDED_CLASSES
        )
        return {}
    return {f"{measure}/{one.label}": value for one in occurring for measure, value in one.scores.items()}


def macro_f1(classes: Iterable[ClassCounts]) -> float:
    """Return the mean F1 of the classes that occur."""
    scores = [one.scores["f1"] for one in classes if one.claimed or one.present]
    return sum(scores) / max(1, len(scores))


def score_classes(labels: LabelSet, verdicts: Sequence[Verdict]) -> Metrics:
    """Log the confusion matrix and each class's scores, and return those with the loss, accuracy and macro F1."""
    predicted, gold, losses = map(torch.tensor, zip(*verdicts, strict=True))
    count, matrix = len(labels), {}
    if count <= _LARGEST_PRINTED_MATRIX:
        confusion = torch.bincount(predicted * count + gold, minlength=count**2).view(count, count)
        logger.info("Confusion matrix (rows are predicted, columns are the truth):\n%s", confusion.numpy())
        matrix = {"confusion": dict(zip(labels.names, confusion.tolist(), strict=True))}
    totals = (torch.bincount(ids, minlength=count).tolist() for ids in (gold[predicted == gold], predicted, gold))
    classes = list(map(ClassCounts, labels.names, *totals))
    logger.info("Report precision, recall, and f1:")
    for one in classes:
        logger.info("Label %s: %.3f, %.3f, %.3f (support %d)", one.label, *one.scores.values())
    overall = {"loss": losses.mean().item(), **accuracy((predicted == gold).tolist()), "f1": macro_f1(classes)}
    return overall | each_class(classes) | matrix


def accuracy(is_right: Sequence[bool]) -> Metrics:
    """Log and return the share of right answers."""
    correct, total = sum(is_right), len(is_right)
    logger.info("Acc. (Correct/Total): %.4f (%d/%d) ", correct / total, correct, total)
    return {"acc": correct / total}
