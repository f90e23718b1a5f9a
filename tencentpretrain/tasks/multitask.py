"""Several classification tasks on one encoder. A batch mixes their rows, and each row trains its own task's head."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tencentpretrain.batch import Metrics
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.tasks import MultitaskConfig
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.heads import continued_labels
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task
from tencentpretrain.tasks.class_scores import Verdict, score_classes
from tencentpretrain.tasks.classifier import at_least_two, classes_of

logger = logging.getLogger(__name__)


class MultitaskTask(Task):
    """Trains a head for each folder of --dataset_path_list, and predicts with all of them."""

    name = target = "classifier_mt"
    metric = "acc"
    other_metrics = ("f1",)
    mean_f1 = "f1"
    optional_inputs = ("text_b",)
    keeps_last = True
    labels: list[LabelSet]

    def tables(self) -> dict[str, Table]:
        if not (folders := self.group(MultitaskConfig).dataset_path_list):
            raise InputError("--dataset_path_list is required")
        joined = {}
        for split in ("train", "dev"):
            tally = Tally(self.reading.skip_bad_rows)
            tables = [self.table(str(Path(folder, f"{split}.tsv")), split, tally) for folder in folders]
            rows = [TableRow(place, cells | {"task": at}) for at, one in enumerate(tables) for place, cells in one.rows]
            joined[split] = Table(", ".join(table.name for table in tables), rows, tally)
            if split == "train":
                own = [classes_of(table.name, table.rows) for table in tables]
                stored = self._labels_of_stored_heads(own)
                self._has_stored_labels = bool(stored)
                self.labels = stored or [
                    at_least_two(one.name, labels) for one, labels in zip(tables, own, strict=True)
                ]
        return joined

    def _labels_of_stored_heads(self, own: list[LabelSet]) -> list[LabelSet]:
        """Return the stored heads' labels if each head can serve the task in its place, and else none."""
        about = self.source.about
        names = about.get("labels", []) if about.get("task") == self.name else []
        if len(names) != len(own):
            return []
        if self.settings.is_given("labels_num_list") and self.source.described.labels_num_list != (*map(len, names),):
            return []
        found = [continued_labels(self.source, *pair) for pair in zip(own, names, strict=True)]
        return [] if None in found else [labels for labels in found if labels]

    def keeps_stored_head(self) -> bool:
        return self._has_stored_labels or "labels" not in self.source.about

    def restore(self) -> None:
        super().restore()
        layers = [self.source.tensors.get(f"output_layers_2.{at}.weight") for at in range(len(self.source.tensors))]
        if not (counts := [len(layer) for layer in layers if layer is not None]):
            raise InputError(f"{self.source.stored[0]}: has no {self.name} head (output_layers_2); fine-tune it first")
        names = self.source.about.get("labels")
        self.labels = list(map(LabelSet, names)) if names else list(map(LabelSet.numbered, counts))

    def about(self) -> CheckpointAbout:
        return super().about() | {"labels": [labels.names for labels in self.labels]}

    def model_config(self, **decided: Any) -> ModelConfig:
        counts = tuple(map(len, self.labels))
        if self.settings.is_given("labels_num_list") and self.source.described.labels_num_list != counts:
            raise InputError(f"the tasks have {[*counts]} labels, not {self.settings.describe('labels_num_list')}")
        return super().model_config(labels_num_list=counts, **decided)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        labels = {}
        if "task" in cells:
            earlier, own = self.labels[: cells["task"]], self.labels[cells["task"]]
            labels["cls"] = Answers.of_sequence(sum(map(len, earlier)) + own.number(cells["label"]))
        return Item(cells, [Example({"src": self.frame_row(cells, tally)}, labels)])

    def decode(self, result: Result) -> list[str]:
        by_task = self._by_task(result.outputs[0])
        return [labels.names[own.argmax()] for labels, own in zip(self.labels, by_task, strict=True)]

    def decode_with_scores(self, result: Result) -> list[dict[str, float]]:
        chances = (logits.softmax(0).tolist() for logits in self._by_task(result.outputs[0]))
        return [dict(zip(names, own, strict=True)) for names, own in zip(self.label_names, chances, strict=True)]

    @property
    def label_names(self) -> list[list[str]]:
        return [list(labels.names) for labels in self.labels]

    def label_chances(self, result: Result) -> list[float]:
        return [chance for task in self.decode_with_scores(result) for chance in task.values()]

    def chance_columns(self) -> list[str]:
        names = [f"prob_{at}_{name}" for at, own in enumerate(self.label_names) for name in own]
        return names if "prob" in self.header() else []

    def condense(self, cells: Cells, output: Tensor) -> Verdict:
        return Verdict.of(self._by_task(output)[cells["task"]], self.labels[cells["task"]].number(cells["label"]))

    def score(self, results: Sequence[Result]) -> Metrics:
        """Return each task's scores under its number, and their means."""
        each, folders = [], self.group(MultitaskConfig).dataset_path_list
        for at, (folder, labels) in enumerate(zip(folders, self.labels, strict=True)):
            logger.info("%s:", folder)
            each.append(score_classes(labels, [outputs[0] for item, outputs in results if item.cells["task"] == at]))
        means = {name: sum(own[name] for own in each) / len(each) for name in ("loss", "acc", "f1")}
        scores = means | {f"{name}_{at}": own[name] for at, own in enumerate(each) for name in means}
        for at, own in enumerate(each):
            scores |= {name.replace("/", f"/{at}_", 1): value for name, value in own.items() if "/" in name}
        return scores

    def values(self, result: Result) -> list[Any]:
        by_task = self._by_task(result.outputs[0])
        vectors = {"logits": by_task, "prob": [logits.softmax(0) for logits in by_task]}
        return [self.decode(result), *([one.tolist() for one in vectors[name]] for name in self.header()[1:])]

    def cells(self, result: Result) -> list[str]:
        labels, *scores = self.values(result)
        spelled = ("|".join(" ".join(f"{value:.4f}" for value in one) for one in by_task) for by_task in scores)
        return ["|".join(labels), *spelled]

    def _by_task(self, logits: Tensor) -> Sequence[Tensor]:
        return logits.split(list(map(len, self.labels)))
