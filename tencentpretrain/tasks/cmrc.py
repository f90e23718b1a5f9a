"""Extractive question answering: point at the answer in a passage, which is read in windows."""

import difflib
import json
import logging
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import torch
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics, Terms
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config.tasks import OffsetsConfig, WindowsConfig
from tencentpretrain.data.cutting import trimmed
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.records import QUESTION_KEYS, read_records, squad_questions
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task
from tencentpretrain.tokenizers.base import Token
from tencentpretrain.tokenizers.word_piece import has_ideographs

logger = logging.getLogger(__name__)

_LONGEST_ANSWER = 64  # In tokens.
_UNSCORED = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")


class _Window(NamedTuple):
    tokens: range  # Of the passage.
    place: int  # Of the first of them in the example.


class CmrcTask(Task):
    """Finds where the answer to a question starts and ends in its passage."""

    name = target = "cmrc"
    metric = "avg"
    other_metrics: tuple[str, ...] = ("f1", "em")
    encodes_otherwise = True
    inputs = ("question", "context")
    original_tokenizer = "char"
    _latest: tuple[str, list[Token]] = ("", [])  # A passage's questions come together.

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        self._margin = self.group(WindowsConfig).empty_answer_margin  # With None, an answer is always given.

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        for row in self.rows(path, tally, ["answers"]):
            with tally.guard(row.place):
                if (answers := row.cells["answers"]) is None:
                    raise InputError("has no answers")
                span = _find(row.cells["context"], *answers[0]) if answers else None
                if answers and span is None and split == "train":
                    raise InputError(f"the answer {answers[0][0][:40]!r} is not in its passage")
                yield TableRow(row.place, row.cells | {"span": span})

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        seen: set[str] = set()
        for record in read_records(path, self.reading, tally, QUESTION_KEYS):
            for one in squad_questions(record, tally):
                if (name := one.id or str(len(seen))) in seen and not labels:
                    tally.bad_row(f"{one.place}: the id {name!r} is used twice")
                    continue
                seen.add(name)
                cells = {"id": name, "question": one.question, "context": one.context, "answers": one.answers}
                yield TableRow(one.place, cells)

    def learn(self, tables: dict[str, Table]) -> None:
        super().learn(tables)
        if count := sum(not row.cells["answers"] for row in tables["train"].rows):
            logger.info("%s: %d questions have no answer, so an empty one is right", tables["train"].name, count)
            self._margin = self._margin or 0.0

    def adapt_to(self, items: dict[str, list[Item]]) -> None:
        if not any(has_ideographs(item.cells["question"]) for item in items.get("dev", ())):
            self.other_metrics = (*self.other_metrics, "squad_f1", "squad_em")

    def family(self, cells: Cells) -> str:
        return cells["context"]

    def about(self) -> CheckpointAbout:
        about = super().about()
        about["settings"]["doc_stride"] = self.group(WindowsConfig).doc_stride
        if self._margin is not None:
            about["settings"]["empty_answer_margin"] = self._margin
        return about

    def encode(self, cells: Cells, tally: Tally) -> Item:
        if cells["context"] != self._latest[0]:
            self._latest = cells["context"], self.tokenizer.encode_with_spans(cells["context"])
        question, tokens = self.tokenize(cells["question"], tally), self._latest[1]
        tally.count_tokens(ids := [token.id for token in tokens], self.tokenizer.find_special("unk"))
        longest = self.seq_length // 2
        if self.is_original and len(question) < self.seq_length - 3:
            longest = self.seq_length - 4
        tally.truncated += len(question) > longest
        question = question[:longest]
        frame = self.tokenizer.frame([question, [-1]], 2 * self.seq_length + 8).ids
        place, room = frame.index(-1), self.seq_length - len(frame) + 1
        if not tokens or room < 1:
            raise InputError("the passage is empty, or seq_length leaves it no room")
        stride = min(room, self.group(WindowsConfig).doc_stride)
        starts = range(0, max(1, len(ids) - room + stride), stride)
        windows = [_Window(range(start, min(start + room, len(ids))), place) for start in starts]
        start, stop = cells.get("span") or (0, 0)
        answer = [at for at, token in enumerate(tokens) if token.start < stop and token.stop > start] if stop else []
        examples = []
        for window in windows:
            framed = self.tokenizer.frame([question, ids[window.tokens.start : window.tokens.stop]], self.seq_length)
            inside = [place + at - window.tokens.start for at in answer if at in window.tokens] or [0]
            labels = {"start": Answers.of_sequence(inside[0]), "end": Answers.of_sequence(inside[-1])}
            examples.append(Example({"src": Text(join(framed.ids), framed.first_segment)}, labels))
        return Item(cells, examples, (tokens, windows))

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        return {name: term._replace(total=term.total / 2) for name, term in model(batch).items()}

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        """Return each example's log-probabilities [2, L] of the start and the end."""
        both = torch.stack(list(self.logits(model, batch).values()), dim=1).log_softmax(2)
        return [own[:, :length].clone() for own, length in zip(both, batch.streams["src"].layout.lengths, strict=True)]

    def decode(self, result: Result) -> str:
        return self.decode_with_scores(result)["answer"]

    def decode_with_scores(self, result: Result) -> dict[str, Any]:
        """Return the answer with its place. It is empty if every window would rather point at its first token."""
        (tokens, windows), context = result.item.notes, result.item.cells["context"]
        pairs = list(zip(result.outputs, windows, strict=True))
        if self._margin is not None and all(
            own[:, 0].sum() - _pick_best(own, one)[0] > self._margin for own, one in pairs
        ):
            return {"answer": "", "start": 0, "end": 0, "score": min(_chance(*pair, 0, 0) for pair in pairs)}
        pick = _pick_as_the_original if self.is_original else _pick_best
        (_, first, last), own, window = max(((pick(*pair), *pair) for pair in pairs), key=lambda one: one[0][0])
        chosen = tokens[window.tokens.start + first : window.tokens.start + last + 1]
        start, end = (chosen[0].start, chosen[-1].stop) if chosen else (0, 0)
        if not self.is_original:
            start, end = trimmed(context, start, end)
        score = _chance(own, window, window.place + first, window.place + last)
        return {"answer": context[start:end], "start": start, "end": end, "score": score}

    def score(self, results: Sequence[Result]) -> Metrics:
        """Score by characters, as CMRC does; and texts with spaces also by words, as SQuAD does."""
        pairs = [(self.decode(one), [text for text, _ in one.item.cells["answers"]]) for one in results]
        answerable = [(answer, golds) for answer, golds in pairs if golds]
        unanswered = sum(not answer for answer, golds in pairs if not golds)  # Each is wholly right, as in SQuAD 2.
        measures = {"f1": _substring_f1, "em": lambda one, other: _bare(one) == _bare(other)}
        if not any(has_ideographs(result.item.cells["question"]) for result in results):
            measures |= {"squad_f1": word_f1, "squad_em": lambda one, other: _words(one) == _words(other)}
        sums = {
            name: sum(max(measure(answer, gold) for gold in golds) for answer, golds in answerable)
            for name, measure in measures.items()
        }
        scores = {name: (total + unanswered) / len(pairs) for name, total in sums.items()}
        if count := len(pairs) - len(answerable):
            scores |= {f"answerable_{name}": total / max(1, len(answerable)) for name, total in sums.items()}
            scores["unanswerable_acc"] = unanswered / count
            if self._margin is None:
                logger.warning(
                    "%d questions have no answer and count as wrong, since this model always gives one; "
                    "--empty_answer_margin 0 lets it answer nothing",
                    count,
                )
        scores["avg"] = (scores["f1"] + scores["em"]) / 2
        percentages = (100 * scores[name] for name in ("avg", "f1", "em"))
        logger.info("Avg: %.4f,F1:%.4f,EM:%.4f,Total:%d,Skip:0", *percentages, len(results))
        losses = []
        for result in results:
            for example, own in zip(result.item.examples, result.outputs, strict=True):
                labels = cast(Example, example).labels
                losses.append(-(own[0, labels["start"].values[0]] + own[1, labels["end"].values[0]]).item() / 2)
        return {"loss": sum(losses) / len(losses), **scores}

    def header(self) -> list[str]:
        return (
            ["id", "answer", "start", "end", "score"] if self.group(OffsetsConfig).output_offsets else ["id", "answer"]
        )

    def values(self, result: Result) -> list[Any]:
        answer = self.decode_with_scores(result)
        return [result.item.cells["id"], *(answer[name] for name in self.header()[1:])]

    def write(self, file: BinaryIO, results: Iterable[Result | None]) -> None:
        decode = self.decode_with_scores if self.group(OffsetsConfig).output_offsets else self.decode
        answers = {result.item.cells["id"]: decode(result) for result in results if result}
        file.write(json.dumps(answers, indent=4, ensure_ascii=False).encode() + b"\n")


def _find(context: str, answer: str, start: int | None) -> tuple[int, int] | None:
    """Return the span of the occurrence nearest to `start`, since offsets are often a little off."""
    starts = (match.start() for match in re.finditer(f"(?={re.escape(answer.strip())})", context) if answer.strip())
    nearest = min(starts, key=lambda found: abs(found - (start or 0)), default=None)
    return None if nearest is None else (nearest, nearest + len(answer.strip()))


def _pick_best(scores: Tensor, window: _Window) -> tuple[float, int, int]:
    starts, ends = scores[:, window.place : window.place + len(window.tokens)]
    allowed = torch.ones(len(starts), len(ends), dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
    best, place = (starts[:, None] + ends).where(allowed, -torch.inf).flatten().max(0)
    return best.item(), *divmod(int(place), len(ends))


def _chance(scores: Tensor, window: _Window, start: int, end: int) -> float:
    """Return the probability of a span, if only the passage and the first token could be pointed at."""
    places = sorted({0, start, end, *range(window.place, window.place + len(window.tokens))})
    return (scores[0, start] + scores[1, end] - scores[:, places].logsumexp(1).sum()).exp().item()


def _pick_as_the_original(scores: Tensor, window: _Window) -> tuple[float, int, int]:
    starts, ends = scores[:, window.place :].exp()
    first = int(starts.argmax())
    last = first + int(ends[first:].argmax())
    return (starts[first] + ends[last]).item(), first, last


def _bare(text: str) -> str:
    return text.lower().strip().translate(_UNSCORED)


def _substring_f1(answer: str, gold: str) -> float:
    answer, gold = _bare(answer), _bare(gold)
    common = difflib.SequenceMatcher(None, answer, gold, autojunk=False).find_longest_match().size
    return 2 * common / max(1, len(answer) + len(gold))


def _words(text: str) -> list[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def word_f1(answer: str, gold: str) -> float:
    """Return SQuAD's F1 of the words that an answer shares with the gold one."""
    ours, theirs = Counter(_words(answer)), Counter(_words(gold))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())
