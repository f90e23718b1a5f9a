"""Classification of a text or a pair of texts."""

import contextlib
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics, Terms
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.tasks import ClassWeightsConfig, SoftTargetsConfig
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.labels import LabelSet, collect_labels, parse_number
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.layers.cross_entropy import cross_entropy
from tencentpretrain.loading.heads import labels_of_stored_head
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task
from tencentpretrain.tasks.class_scores import Verdict, score_classes

logger = logging.getLogger(__name__)

_UNBALANCED = 3  # The largest class over the smallest.


class ClassifierTask(Task):
    """Picks one class for a text or a pair. Tasks with a head of the same shape derive from it."""

    name = "classifier"
    target = "classifier"
    metric = "acc"
    other_metrics: tuple[str, ...] = ("f1",)
    mean_f1: ClassVar[str | None] = "f1"
    optional_inputs: ClassVar[tuple[str, ...]] = ("text_b",)
    class_layer = "output_layer_2.weight"
    list_columns: ClassVar[tuple[str, ...]] = ("logits",)
    problem_type: ClassVar[str | None] = None
    """transformers' word for a head of this shape that does not pick one class."""
    labels: LabelSet
    _has_stored_labels = False
    _class_weights: Tensor | None = None

    def label_columns(self, split: str) -> list[str]:
        if split == "train" and self.group(SoftTargetsConfig).soft_targets:
            return ["label", "logits"]
        return ["label"]

    def learn(self, tables: dict[str, Table]) -> None:
        super().learn(tables)
        train = tables["train"]
        own = self.find_labels(train)
        stored = labels_of_stored_head(self.source, own, self.class_layer, self._asked_labels_num(train))
        self._has_stored_labels = stored is not None
        self.labels = stored or self.new_labels(own, train)
        self._check_labels_num(train.name)
        if "logits" in train.rows[0].cells:
            self._check_teachers_order(train)

    def find_labels(self, table: Table) -> LabelSet:
        """Return the labels that the training table uses."""
        return classes_of(table.name, table.rows)

    def new_labels(self, own: LabelSet, table: Table) -> LabelSet:
        """Return the classes of a new head for the labels `own`."""
        return at_least_two(table.name, own)

    def classes(self, cells: Cells) -> tuple[int, ...]:
        return self.labels_of(cells)

    def labels_of(self, cells: Cells) -> tuple[int, ...]:
        """Return the ids of a labelled row's labels."""
        return (self.labels.number(cells["label"]),)

    def adapt_to(self, items: dict[str, list[Item]]) -> None:
        if "class_weights" not in self.settings:
            return
        counts = Counter(number for item in items["train"] for number in self.labels_of(item.cells))
        if self.group(ClassWeightsConfig).class_weights == "balanced":
            sizes = torch.tensor([counts[number] for number in range(len(self.labels))])
            self._class_weights = self.balanced_weights(sizes, len(items["train"]))
        elif counts and not self.settings.is_given("class_weights"):
            self._warn_if_unbalanced(counts)

    def balanced_weights(self, sizes: Tensor, rows_num: int) -> Tensor:
        """Return weights that give each class an equal share of the loss, and whose mean over the rows is 1."""
        return rows_num / (sizes.count_nonzero() * sizes.clamp(min=1))

    def _warn_if_unbalanced(self, counts: Counter[int]) -> None:
        (common, most), (rare, least) = counts.most_common()[0], counts.most_common()[-1]
        if most >= _UNBALANCED * least:
            logger.warning(
                "The classes are unbalanced: %r has %d training rows, and %r has %d. --class_weights balanced makes "
                "the rare ones count as much, and --best_metric %s picks the model by the mean F1 of all",
                *(self.labels.names[common], most, self.labels.names[rare], least, self.mean_f1),
            )

    def restore(self) -> None:
        path, about, head = self.source.stored[0], self.source.about, self.source.tensors.get(self.class_layer)
        if head is None:
            layer = self.class_layer.removesuffix(".weight")
            raise InputError(f"{path}: has no {self.target} head ({layer}); fine-tune it first")
        # Only the original's files leave open whether several outputs are classes or labels.
        kind = about.get("problem_type") or ("regression" if len(head) == 1 else None)
        if kind != self.problem_type and (about or "regression" in (kind, self.problem_type)):
            raise InputError(f"{path}: is a model for {kind or 'picking one class'}, not for {self.name}")
        self.labels = LabelSet(about["labels"]) if "labels" in about else LabelSet.numbered(len(head))
        self._check_labels_num(path)

    def about(self) -> CheckpointAbout:
        about = super().about() | {"labels": self.labels.names}
        return about | {"problem_type": self.problem_type} if self.problem_type else about

    def model_config(self, **decided: Any) -> ModelConfig:
        if not self.has_general_head:
            decided["labels_num"] = len(self.labels)
        return super().model_config(**decided)

    def keeps_stored_head(self) -> bool:
        head, about = self.source.tensors.get(self.class_layer), self.source.about
        fits = head is None or len(head) == len(self.labels)
        return fits and (self._has_stored_labels or about.get("labels", self.labels.names) == self.labels.names)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        labels = self.answers(cells) if self.label_column in cells else {}
        return Item(cells, [Example({"src": self.frame_row(cells, tally)}, labels)])

    def answers(self, cells: Cells) -> dict[str, Answers]:
        """Return what the model should learn from a labelled row, by loss term."""
        answers = {"cls": Answers.of_sequence(self.labels.number(cells["label"]))}
        if "logits" in cells:
            if len(scores := list(map(parse_number, cells["logits"].split()))) != len(self.labels):
                raise InputError(f"has {len(scores)} logits, but there are {len(self.labels)} labels")
            answers["soft"] = Answers.of_numbers(scores)
        return answers

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        if "soft" not in batch.labels and self._class_weights is None:
            return model(batch)
        logits, gold = model(batch, predict=True)["cls"].float(), batch.labels["cls"].values
        term = cross_entropy(logits, gold)
        if self._class_weights is not None:
            term = term._replace(total=F.cross_entropy(logits, gold, self._class_weights.to(logits), reduction="sum"))
        if "soft" in batch.labels:
            soft = (logits - batch.labels["soft"].values).square().mean(1).sum()
            share = self.group(SoftTargetsConfig).soft_alpha
            term = term._replace(total=share * soft + (1 - share) * term.total)
        return {"cls": term}

    def decode(self, result: Result) -> Any:
        return self.labels.names[result.outputs[0].argmax()]

    def decode_with_scores(self, result: Result) -> Any:
        return dict(zip(self.labels.names, self.label_chances(result), strict=True))

    @property
    def label_names(self) -> list[Any] | None:
        return list(self.labels.names)

    def label_chances(self, result: Result) -> list[float]:
        return self.chances(result.outputs[0]).tolist()

    def chance_columns(self) -> list[str]:
        return [f"prob_{name}" for name in self.labels.names] if "prob" in self.header() else []

    def condense(self, cells: Cells, output: Tensor) -> Any:
        return Verdict.of(output, self.labels.number(cells["label"]))

    def score(self, results: Sequence[Result]) -> Metrics:
        return score_classes(self.labels, [result.outputs[0] for result in results])

    def values(self, result: Result) -> list[Any]:
        return [self.decode(result), *self._scores(result)]

    def cells(self, result: Result) -> list[str]:
        return [self.label_cell(result), *(" ".join(map(str, scores)) for scores in self._scores(result))]

    def _scores(self, result: Result) -> list[list[float]]:
        vectors = {"logits": result.outputs[0], "prob": self.chances(result.outputs[0])}
        return [vectors[name].tolist() for name in self.header()[1:]]

    def label_cell(self, result: Result) -> str:
        """Spell a prediction for the column label."""
        return str(self.decode(result))

    def chances(self, logits: Tensor) -> Tensor:
        """Turn one row's logits into probabilities."""
        return logits.softmax(0)

    def _asked_labels_num(self, train: Table) -> int | None:
        if self.settings.is_given("labels_num"):
            return self.source.described.labels_num
        return len(train.rows[0].cells.get("logits", "").split()) or None

    def _check_teachers_order(self, train: Table) -> None:
        """A teacher's logits follow its own head, which need not have the labels in this one's order."""
        votes: Counter[tuple[int | None, int]] = Counter()
        for _, cells in train.rows:
            with contextlib.suppress(InputError, ValueError):  # Encoding names the bad rows.
                scores = list(map(parse_number, cells["logits"].split()))
                votes[self.labels.find(cells["label"]), scores.index(max(scores))] += 1
        favourites = {label: column for (label, column), _ in reversed(votes.most_common())}
        if set(favourites) == set(favourites.values()) and any(label != at for label, at in favourites.items()):
            logger.warning("%s: its logits seem to be in another order than the labels %s", train.name, self.labels)

    def _check_labels_num(self, source: object) -> None:
        if self.settings.is_given("labels_num") and self.source.described.labels_num != len(self.labels):
            raise InputError(f"{source}: has {len(self.labels)} labels, not {self.settings.describe('labels_num')}")


def classes_of(path: str, rows: Sequence[TableRow]) -> LabelSet:
    """Return the classes that the rows use, and warn of labels that look like mistakes."""
    counts = Counter(row.cells["label"].strip() for row in rows)
    labels = collect_labels(path, counts)
    looks: dict[str, str] = {}
    for name in labels.names:
        look = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := looks.setdefault(look, name)) != name:
            logger.warning("%s: the labels %a and %a look alike, but are two classes", path, first, name)
    if lone := [name for name in labels.names if counts[name] == 1]:
        logger.warning("%s: a single row has the label %s; is it data?", path, ", ".join(map(repr, lone[:5])))
    return labels


def at_least_two(path: str, labels: LabelSet) -> LabelSet:
    """Return the labels of a new head, or refuse a single one."""
    if len(labels) < 2:
        raise InputError(f"{path}: has only the label {labels}; a classifier needs two or more")
    return labels
