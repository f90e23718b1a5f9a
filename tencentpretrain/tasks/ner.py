"""Tagging every word of a text. A word's tag is read at its first token; a long text is read in overlapping windows."""

import bisect
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.settings import Source
from tencentpretrain.config.tasks import EntitiesConfig, TagsConfig
from tencentpretrain.data.entities import entities_of, word_spans
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.labels import read_label_ids
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.opening import open_shards
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import ListCell, TableRow, read_table
from tencentpretrain.data.tags import as_iobes, is_conll, is_plain_text, is_strict_bio, read_conll, repair_bio, words_of
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.table_formats import as_text
from tencentpretrain.files.text import TextFile
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task
from tencentpretrain.tasks.class_scores import ClassCounts, each_class

logger = logging.getLogger(__name__)

_PAD_TAG = "[PAD]"  # The original's head has a class more than its label2id file.
_MEASURES = ("precision", "recall", "f1")
_OVERLAP = 4  # Windows share one part in this many.


class _Window(NamedTuple):
    """Holds a tag for each word of a window and, unless only scores are wanted, the probabilities of all tags."""

    numbers: list[int]
    chances: Tensor | None


class NerTask(Task):
    """Gives each word a tag, and is scored by the entities that the tags mark, if they mark any."""

    name = target = "ner"
    metric = "f1"
    other_metrics = ("f1", "precision", "recall", "acc")
    scorer = "seqeval.metrics"
    list_columns = ("text_a", "label")
    original_tokenizer = "space"
    encodes_otherwise = True
    tags: list[str]

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        if self._writes_entities:
            yield from (TableRow(place, as_raw_text(cells)) for place, cells in self._raw_rows(path, tally))
            return
        for file in open_shards(path, self.reading):
            columns = Columns(file, [*labels, *self.inputs], (), self.reading, tally)
            if isinstance(file, TextFile) and is_conll(file, columns):
                logger.info("%s: has no column text_a, so it is read as CoNLL columns", file)
                columns.log_needless_flags()
                yield from read_conll(file, tally, None if labels else self.tags)
            else:
                yield from read_table(file, columns.wanted, (), tally, self.reading, self.list_columns)

    def _raw_rows(self, path: RowSource, tally: Tally) -> Iterator[TableRow]:
        """A file of text has a text per line, tabs and all, unless a header names the column."""
        for file in open_shards(path, self.reading):
            columns = Columns(file, self.inputs, (), self.reading, tally)
            if isinstance(file, TextFile) and is_plain_text(file, columns):
                yield from (
                    TableRow(f"{file}:{number}", {"text_a": line}) for number, line in file.lines(tally.bad_row)
                )
            else:
                yield from read_table(file, self.inputs, (), tally, self.reading, self.list_columns)

    @property
    def _writes_entities(self) -> bool:
        return self.group(EntitiesConfig).output_entities

    def learn(self, tables: dict[str, Table]) -> None:
        rows = [words_of(row.cells["label"]) for row in tables["train"].rows]
        seen, stored = {tag for row in rows for tag in row}, self.source.about.get("labels", [])
        is_known = self.source.about.get("task") == self.name and seen <= set(stored)
        listed = self._listed_tags()
        if is_known and (not listed or listed[:-1] == stored):
            self.tags = stored
        else:
            self.tags = listed or sorted(seen, key=lambda tag: (tag != "O", tag[1:], tag))
        if len(self.tags) < 2:
            raise InputError(f"{tables['train'].name}: has only the tag {', '.join(seen)}; a tagger needs two")
        has_all_beginnings = all(f"B{tag[1:]}" in self.tags for tag in self.tags if tag[0] == "I")
        self._is_strict = all(map(is_strict_bio, rows)) and has_all_beginnings
        if not any(as_iobes(tag)[0] in "BIS" for tag in seen):  # Parts of speech, say.
            self.metric = "acc"

    def restore(self) -> None:
        super().restore()
        path, about, listed = self.source.stored[0], self.source.about, self._listed_tags()
        self.tags, self._is_strict = about.get("labels") or listed, about.get("is_strict_bio", False)
        if not self.tags:
            raise InputError(f"{path}: does not say its tags; name them with --label2id_path")
        if listed and listed[:-1] != [tag for tag in self.tags if tag != _PAD_TAG]:
            listing = self.group(TagsConfig).label2id_path
            raise InputError(f"{path}: has other tags than {listing}: {', '.join(self.tags)}")
        has_crf = "crf.transitions" in self.source.tensors
        if self.settings.is_given("crf_target") and self.source.described.crf_target != has_crf:
            asked = self.settings.describe("crf_target")
            raise InputError(f"{path}: has {'a' if has_crf else 'no'} CRF, at odds with {asked}")
        self.settings.add(Source.DERIVED, {"crf_target": has_crf}, path)

    def about(self) -> CheckpointAbout:
        return super().about() | {"labels": self.tags, "is_strict_bio": self._is_strict}

    def model_config(self, **decided: Any) -> ModelConfig:
        return super().model_config(labels_num=len(self.tags), **decided)

    def encode(self, cells: Cells, tally: Tally) -> Item:
        words = words_of(cells["text_a"])
        if self.is_original and type(cells["text_a"]) is str:  # It reads an empty word between two spaces.
            words = cells["text_a"].strip().split(" ")
        gold = self._gold(cells["label"], len(words)) if "label" in cells else [0] * len(words)
        opening, closing = ([], []) if self.is_original else (self.tokenizer.opening, [self.tokenizer.special("sep")])
        room = max(1, self.seq_length - len(opening + closing))
        whole = [self.tokenize(f" {word}", tally) for word in words]
        pieces = [ids[:room] or [self.tokenizer.special("unk")] for ids in whole]
        windows = list(_windows(list(map(len, pieces)), room))
        tally.truncated += any(len(ids) > room for ids in whole) or (self.is_original and len(windows) > 1)
        if self.is_original:
            del windows[1:]
        examples = []
        for window in windows:
            firsts = np.cumsum([len(opening), *map(len, pieces[window])])[:-1]
            labels = {"ner": Answers(firsts, join(gold[window])), "crf": Answers.of_sequence(len(firsts))}
            examples.append(Example({"src": Text(join(opening, *pieces[window], closing))}, labels))
        return Item(cells, examples, (windows, gold))

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        outputs = self.logits(model, batch)
        usable = len(self.tags) - 1 if self.tags[-1] == _PAD_TAG and not self.is_original else len(self.tags)
        numbers = outputs["ner"][:, :usable].argmax(1)
        if "tags" in outputs:  # A CRF's best path, which counts wherever it has a usable tag.
            numbers = outputs["tags"].long().where(outputs["tags"] < usable, numbers)
        sizes = [len(example.labels["ner"].positions) for example in examples]
        chances = outputs["ner"][:, :usable].softmax(1).split(sizes)
        return [_Window(own.tolist(), other) for own, other in zip(numbers.split(sizes), chances, strict=True)]

    def condense(self, cells: Cells, output: _Window) -> _Window:
        return output._replace(chances=None)

    def decode(self, result: Result) -> list[str]:
        """Return a tag per word."""
        tags = [self.tags[number] for own, kept in _kept_parts(result) for number in own.numbers[kept]]
        return repair_bio(tags) if self._is_strict else tags

    def decode_with_scores(self, result: Result) -> list[dict[str, float]]:
        rows = (row for own, kept in _kept_parts(result) for row in own.chances[kept].tolist())
        return [dict(zip(self.tags, row, strict=False)) for row in rows]

    def entities(self, result: Result) -> list[dict[str, Any]]:
        """Return the entities of a row that came from `as_raw_text`."""
        chances = []
        for own, kept in _kept_parts(result):
            chances += own.chances.gather(1, torch.tensor(own.numbers)[:, None])[kept, 0].tolist()
        return entities_of(result.item.cells["raw"], result.item.cells["spans"], self.decode(result), chances)

    @property
    def label_names(self) -> list[str]:
        return [tag for tag in self.tags if tag != _PAD_TAG]

    def score(self, results: Sequence[Result]) -> Metrics:
        gold = [[self.tags[number] for number in result.item.notes[1]] for result in results]
        predicted = list(map(self.decode, results))
        hits = [one == other for own in zip(gold, predicted, strict=True) for one, other in zip(*own, strict=True)]
        sides = [[list(map(as_iobes, row)) for row in side] for side in (gold, predicted)]
        with warnings.catch_warnings(action="ignore"):
            scores = {name: float(getattr(self.library, f"{name}_score")(*sides)) for name in _MEASURES}
        logger.info("Report precision, recall, and f1:")
        logger.info("%.3f, %.3f, %.3f", *scores.values())
        return scores | {"acc": sum(hits) / max(1, len(hits))} | each_class(self._count_types(*sides))

    def _count_types(self, gold: list[list[str]], predicted: list[list[str]]) -> list[ClassCounts]:
        with warnings.catch_warnings(action="ignore"):
            true, found = (set(self.library.sequence_labeling.get_entities(side)) for side in (gold, predicted))
        hits, claimed, present = (Counter(kind for kind, _, _ in own) for own in (true & found, found, true))
        return [ClassCounts(kind, hits[kind], claimed[kind], present[kind]) for kind in sorted(claimed + present)]

    def header(self) -> list[str]:
        return ["entities" if self._writes_entities else "pred_label"]

    def values(self, result: Result) -> list[Any]:
        return [self.entities(result) if self._writes_entities else self.decode(result)]

    def cells(self, result: Result) -> list[str]:
        if self._writes_entities:
            return [as_text(self.entities(result))]
        return ["".join(f"{tag} " for tag in self.decode(result))]

    def _listed_tags(self) -> list[str]:
        path = self.group(TagsConfig).label2id_path
        return [*(tag for tag in read_label_ids(path) if tag != _PAD_TAG), _PAD_TAG] if path else []

    def _gold(self, cell: str, count: int) -> list[int]:
        if len(tags := words_of(cell)) != count:
            raise InputError(f"has {count} tokens, but {len(tags)} tags")
        if unknown := [tag for tag in tags if tag not in self.tags]:
            raise InputError(f"the tag {unknown[0]!r} is not among {', '.join(self.tags[:20])}")
        return list(map(self.tags.index, tags))


def as_raw_text(cells: Cells) -> Cells:
    """Cut a row's text into words, and keep where each stands."""
    text = str(cells["text_a"])
    spans = list(word_spans(text))
    return cells | {"text_a": ListCell.of([text[start:end] for start, end in spans]), "raw": text, "spans": spans}


def _kept_parts(result: Result) -> Iterator[tuple[Any, slice]]:
    """Yield each window's output, and which of its words count. Of an overlap each gives the half nearer its middle."""
    windows, _ = result.item.notes
    middles = [(one.stop + other.start) // 2 for one, other in pairwise(windows)]
    edges = [0, *middles, windows[-1].stop] if windows else []
    for own, window, (start, stop) in zip(result.outputs, windows, pairwise(edges), strict=True):
        yield own, slice(start - window.start, stop - window.start)


def _windows(lengths: list[int], room: int) -> Iterator[slice]:
    """Yield runs of whole words that fit in `room`, given each word's number of tokens."""
    ends, start = list(accumulate(lengths, initial=0)), 0
    while start < len(lengths):
        stop = bisect.bisect_right(ends, ends[start] + room) - 1
        yield slice(start, stop)
        if stop == len(lengths):
            return
        # The next window must reach at least one word further.
        start = bisect.bisect_left(ends, max(ends[stop] - room // _OVERLAP, ends[stop + 1] - room, ends[start] + 1))
