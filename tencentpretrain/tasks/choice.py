"""Multiple choice: C3's questions on a passage, and ChID's idioms for blanks. Each choice is a sequence of its own."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import torch
from torch import nn

from tencentpretrain.batch import Batch, Ints, Metrics
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.tasks import ChoicesConfig, IdiomAnswersConfig
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.records import Record, read_records
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_object
from tencentpretrain.tasks.base import Cells, Item, Result, Task
from tencentpretrain.tasks.class_scores import accuracy

_BLANK = re.compile(r"(#idiom\d+#)")


class ChoiceTask(Task):
    """Scores each choice as a sequence of its own, and picks the best."""

    target = "choice"
    metric = "acc"
    encodes_otherwise = True

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        logits = self.logits(model, batch)["choice"]
        return [own[: len(example.texts("src"))] for own, example in zip(logits, examples, strict=True)]

    def picks(self, result: Result) -> list[int]:
        """Return a choice for each of the item's examples."""
        return [int(logits.argmax()) for logits in result.outputs]

    def score(self, results: Sequence[Result]) -> Metrics:
        answered: list[tuple[torch.Tensor, int, int]] = []
        for result in results:
            answered += zip(result.outputs, self.picks(result), result.item.notes, strict=True)
        loss = sum(-logits.log_softmax(0)[gold].item() for logits, _, gold in answered) / len(answered)
        return {"loss": loss, **accuracy([pick == gold for _, pick, gold in answered])}


class C3Task(ChoiceTask):
    """Picks the answer to a question on a passage, from JSON in C3's layout."""

    name = "c3"
    inputs = ("passage", "question", "choice")
    own_suffix = ".jsonl"

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return self.rows(path, tally, ["answer"])

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        for number, record in enumerate(read_records(path, self.reading, tally)):
            with tally.guard():
                if len(parts := record.items()) < 2:
                    raise InputError(f"{record.place}: expected a list of the passage's lines and its questions")
                name, passage = parts[2].value if len(parts) > 2 else number, "\n".join(parts[0].texts())
                for at, one in enumerate(parts[1].items()):
                    question, choices = one.key("question").text(), one.key("choice").texts()
                    cells: Cells = {"passage": passage, "question": question, "choice": choices}
                    cells |= {label: one.key(label).text() for label in labels}
                    yield TableRow(one.place, cells | {"id": one.value.get("id", f"{name}-{at}")})

    def encode(self, cells: Cells, tally: Tally) -> Item:
        choices = list(cells["choice"])
        spelled = [choice.strip().lower() for choice in choices]
        if not choices or ("answer" in cells and cells["answer"].strip().lower() not in spelled):
            raise InputError("the answer is not among the choices")
        gold = spelled.index(cells["answer"].strip().lower()) if "answer" in cells else 0
        texts = [cells["question"], cells["passage"]]
        if self.is_original:
            choices = spelled + ["No Answer"] * (self.group(ChoicesConfig).max_choices_num - len(choices))
            texts = [text.lower() for text in texts]
        question, passage = (self.tokenize(text, tally) for text in texts)
        firsts = ([*self.tokenize(choice, tally), self.tokenizer.special("sep"), *question] for choice in choices)
        framed = [self.tokenizer.frame([first, passage], self.seq_length) for first in firsts]
        tally.truncated += any(one.was_cut for one in framed)
        return Item(cells, [_example([Text(join(one.ids), one.first_segment) for one in framed], gold)], [gold])

    def family(self, cells: Cells) -> str:
        return cells["passage"]

    def model_config(self, **decided: Any) -> ModelConfig:
        if not self.is_original:
            self.settings.mark_needless(["max_choices_num"], "every choice is scored, and no others")
        return super().model_config(**decided)

    def decode(self, result: Result) -> int:
        return self.picks(result)[0]

    def decode_with_scores(self, result: Result) -> dict[int, float]:
        return dict(enumerate(result.outputs[0].softmax(0).tolist()))

    def header(self) -> list[str]:
        return ["id", "label"]

    def values(self, result: Result) -> list[Any]:
        return [result.item.cells["id"], self.decode(result)]

    def write(self, file: BinaryIO, results: Iterable[Result | None]) -> None:
        for result in filter(None, results):
            file.write(json.dumps({"id": result.item.cells["id"], "label": self.decode(result)}).encode() + b"\n")


class ChidTask(ChoiceTask):
    """Picks an idiom for each blank of some passages, which share their candidates."""

    name = "chid"
    inputs = ("content", "candidates")
    original_tokenizer = "char"

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        files = self.group(IdiomAnswersConfig)
        sources = {"train": files.train_answer_path, "dev": files.dev_answer_path, "test": files.test_answer_path}
        idle = [f"{name}_answer_path" for name in ("dev", "test") if not self.settings[f"{name}_path"]]
        self.settings.mark_needless(idle, "there is no such table")
        if (source := sources[split]) is None:
            raise InputError(f"{path}: needs its answers in --{split}_answer_path")
        answers = read_object(source)
        for place, cells in self.rows(path, tally):
            blanks = [blank for passage in cells["content"] for blank in _BLANK.findall(passage)]
            numbers = range(len(cells["candidates"]))
            if lacking := [one for one in blanks if type(answers.get(one)) is not int or answers[one] not in numbers]:
                tally.bad_row(f"{place}: {source} has no candidate's number for {lacking[0]}")
            else:
                yield TableRow(place, cells | {"answers": [answers[blank] for blank in blanks]})

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        for record in read_records(path, self.reading, tally, self.inputs):
            with tally.guard():
                yield TableRow(record.place, {name: record.key(name).texts() for name in self.inputs})

    def encode(self, cells: Cells, tally: Tally) -> Item:
        candidates = [self.tokenize(idiom, tally) for idiom in cells["candidates"]]
        mask = [self.tokenizer.special("mask")]
        sides = []
        for passage in Record("content", cells["content"]).texts():
            parts = [mask if at % 2 else self.tokenize(part, tally) for at, part in enumerate(_BLANK.split(passage))]
            sides += [(join([], *parts[:at]), join([], *parts[at + 1 :])) for at in range(1, len(parts), 2)]
        if not (candidates and sides):
            raise InputError("has no candidate, or no blank such as #idiom000123#")
        # The original leaves no room for the candidate, and then cuts the end.
        room = max(0, self.seq_length - 4 - (0 if self.is_original else max(map(len, candidates))))
        tally.truncated += any(len(left) + len(right) > room for left, right in sides)
        gold = cells.get("answers", [0] * len(sides))
        texts = ([self._text(candidate, left, right, room) for candidate in candidates] for left, right in sides)
        return Item(cells, list(map(_example, texts, gold)), gold)

    def _text(self, candidate: list[int], left: Ints, right: Ints, room: int) -> Text:
        kept, sep = min(len(left), max(room // 2, room - len(right))), self.tokenizer.special("sep")
        whole = join(self.tokenizer.opening, candidate, sep, left[len(left) - kept :], sep, right[: room - kept], sep)
        ids = whole[: self.seq_length]
        if self.is_original:  # It puts everything in the padding's segment, and so attends to the padding too.
            return Text(join(ids, [self.tokenizer.pad_id] * (self.seq_length - len(ids))), segment=0)
        return Text(ids, len(self.tokenizer.opening) + len(candidate) + 1)

    def picks(self, result: Result) -> list[int]:
        """Take the surest pairs first, and each candidate once for as long as any is left."""
        logits, picks = torch.stack(result.outputs), super().picks(result)
        for _ in range(min(logits.shape)):
            blank, candidate = divmod(int(logits.argmax()), logits.shape[1])
            picks[blank], logits[blank], logits[:, candidate] = candidate, -torch.inf, -torch.inf
        return picks

    def decode(self, result: Result) -> dict[str, int]:
        blanks = _BLANK.findall(" ".join(Record("content", result.item.cells["content"]).texts()))
        return dict(zip(blanks, self.picks(result), strict=True))

    def write(self, file: BinaryIO, results: Iterable[Result | None]) -> None:
        picks = {blank: pick for result in results if result for blank, pick in self.decode(result).items()}
        file.write(json.dumps(picks, indent=2).encode() + b"\n")


def _example(choices: list[Text], gold: int) -> Example:
    labels = {"choice": Answers.of_sequence(gold), "choices": Answers.of_sequence(len(choices))}
    return Example({"src": choices}, labels)
