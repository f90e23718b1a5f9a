"""Supervised pre-training on labelled texts or pairs, alone or with masked language modelling."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.errors import InputError
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, PretrainTrainer
from tencentpretrain.tokenizers.base import first_share


class ClsDataset(DatasetBuilder):
    """Stores a row's two segments and the number of its label."""

    format = CorpusFormat("label TAB text, or label TAB text TAB text", ("label", "text_a", "text_b"), ("text_b",))
    closes_single_text: ClassVar[bool] = False  # The original leaves this SEP out, in cls only.

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            text, second = line.ids["text_a"], []
            if "text_b" in line.ids:
                second = [*line.ids["text_b"], self.sep]
                text = text[: first_share(len(text), len(second), self.config.seq_length - 2)]
            first = [self.cls, *text]
            if second or self.closes_single_text:
                first.append(self.sep)
            ids = (first + second)[: self.config.seq_length]
            self.tally.truncated += len(text) < len(line.ids["text_a"]) or len(ids) < len(first) + len(second)
            label = self.labels.setdefault(line.texts["label"].strip(), len(self.labels))
            yield [ids[: len(first)], ids[len(first) :], [label]]


class ClsMlmDataset(ClsDataset):
    """Stores the same rows as `cls`, but ends a single text with SEP too."""

    special_tokens = ("cls", "sep", "mask")
    settings = MASKING_SETTINGS
    closes_single_text = True


class ClsDataLoader(CorpusLoader):
    """Serves each row unchanged, with its class."""

    record_shapes: ClassVar[tuple[str, ...]] = ("XnL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        first, second, (label,) = items
        return self.labelled(join(first, second), len(first), self.dataset.about["labels"][label])

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        row, label, lengths = record
        if sum(lengths) != len(row[0]):
            raise ValueError("the lengths do not add up")
        return self.labelled(self.record_ids(row), lengths[0], str(label))

    def labelled(self, ids: Ints, first_segment: int, label: str) -> Example:
        """Make an example whose whole sequence has this label."""
        return Example({"src": Text(ids, first_segment)}, {"cls": Answers.of_sequence(label_number(self, label))})


def label_number(loader: CorpusLoader, label: str) -> int:
    """Return the model's number for a label, refusing one that the model does not have."""
    number = loader.recipe.labels.find(label) if loader.recipe.labels else None
    if number is None:
        raise InputError(f"{loader.dataset.path}: the label {label!r} is not among the model's: {loader.recipe.labels}")
    return number


class ClsMlmDataLoader(ClsDataLoader):
    """Serves each row masked, with its class."""

    record_shapes = ("XYnL", "XnL")

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        first, second, (label,) = items
        return self._example(*self.mask(join(first, second), rng), len(first), self.dataset.about["labels"][label])

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        label, lengths = record[-2:]
        return self._example(*self.mask_record(record, sum(lengths), rng), lengths[0], str(label))

    def _example(self, ids: Ints, originals: Answers, first_segment: int, label: str) -> Example:
        example = self.labelled(ids, first_segment, label)
        return Example(example.streams, {"mlm": originals, **example.labels})


class ClsTrainer(PretrainTrainer):
    """Trains the classification head alone."""

    targets = ("cls",)
    log_fields = (("acc", "acc:"),)


class ClsMlmTrainer(PretrainTrainer):
    """Trains the masked-token and classification heads together."""

    targets = ("mlm", "cls")
    log_fields = tuple((name, f"{name}:") for name in ("loss_mlm", "loss_cls", "acc_mlm", "acc_cls"))
    perplexity_of = ("loss_mlm",)
