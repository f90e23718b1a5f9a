"""Supervised training of a retriever on questions with their passages, as in DPR."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.config.tasks import RetrieverConfig
from tencentpretrain.data.example import Answers, Example, Text, in_groups
from tencentpretrain.data.matches import text_key, wanted_keys
from tencentpretrain.data.passages import retrieval_example
from tencentpretrain.data.records import QUESTION_KEYS, Record, read_records, squad_questions
from tencentpretrain.data.sentences import SIDES, SentenceReader
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets.retrieval import score_scale
from tencentpretrain.tasks.base import Cells, Item, Result, Task

logger = logging.getLogger(__name__)

Passage = tuple[str, str]  # Title and text.
_QUESTIONS_PER_PRODUCT = 256


class RetrieverTask(Task):
    """Trains two towers to score a question highest with its own passage."""

    name = "retriever"
    target = "ict"
    metric = "mrr"
    inputs = ("question",)
    needs_dual = True
    has_general_head = True

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        self._tuning = tuning = self.group(RetrieverConfig)
        sentence = source.about.get("sentence")
        self._questions, self._passages = (SentenceReader(self.tokenizer, sentence, name) for name in SIDES)
        self._negatives_num = tuning.train_hard_neg if tuning.train_with_neg else 0
        if not tuning.train_hard_neg:
            self.settings.mark_needless(["train_with_neg"], "--train_hard_neg is 0")
        if not (tuning.dev_path or tuning.test_path):
            self.settings.mark_needless(["val_av_rank_hard_neg", "val_av_rank_other_neg"], "there is no --dev_path")

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        pooled: set[Passage] = set()
        # A question may come in several rows. They share one set, which is whole by the time that they are encoded.
        right_keys = defaultdict[int, set[int]](set)
        for record in read_records(path, self.reading, tally, QUESTION_KEYS):
            is_squad = record.has("data") or record.has("context")
            for place, cells in _squad_rows(record, tally) if is_squad else _dpr_rows(record, tally):
                if split != "train":  # Every question is ranked against one pool, which needs each passage once.
                    offered = cells["hard"][: self._tuning.val_av_rank_hard_neg]
                    offered += cells["other"][: self._tuning.val_av_rank_other_neg]
                    cells = cells | {"fixed": [one for one in offered if one not in pooled], "hard": [], "other": []}
                    pooled.update(offered)
                elif not self._negatives_num:
                    cells = cells | {"hard": [], "other": []}
                keys = right_keys[text_key(cells["question"])]
                keys.update(map(_passage_key, cells["right"]))
                yield TableRow(place, cells | {"right": keys})

    def encode(self, cells: Cells, tally: Tally) -> Item:
        if not (cells["question"].strip() and "".join(cells["positive"]).strip()):
            raise InputError("the question or its passage is empty")
        question = self._questions.passage("", cells["question"], self.seq_length, Tally())
        positive = self._encode(cells["positive"], tally)
        wanted = wanted_keys(cells["right"])
        cells = {name: cell for name, cell in cells.items() if name != "right"}  # A resumed run compares the others.
        return Item(cells, [functools.partial(self._example, question, positive, cells, wanted)], wanted.values)

    def _encode(self, passage: Passage, tally: Tally) -> Text:
        return self._passages.passage(*passage, self.seq_length, tally)

    def _example(
        self, question: Text, positive: Text, cells: Cells, wanted: Answers, rng: np.random.Generator | None
    ) -> Example:
        negatives = cells.get("fixed", [])
        if rng is not None:
            shuffled = [cells[kind][at] for kind in ("hard", "other") for at in rng.permutation(len(cells[kind]))]
            wrong = (passage for passage in shuffled if _passage_key(passage) not in wanted.values)
            negatives = list(islice(wrong, self._negatives_num))
        texts = [self._encode(passage, Tally()) for passage in negatives]
        offered = [[_passage_key(passage)] for passage in (cells["positive"], *negatives)]
        return retrieval_example(question, [positive, *texts], wanted, offered)

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        vectors = self.logits(model, batch)
        passages = vectors["passages"].split([len(example.texts("src_1")) for example in examples])
        return list(zip(vectors["queries"], passages, strict=True))

    def decode(self, result: Result) -> list[float]:
        return result.outputs[0][0].tolist()

    def score(self, results: Sequence[Result]) -> Metrics:
        """Rank each question's best right passage among the whole file's: unlike in Megatron, not within a batch."""
        pool: dict[Passage, Tensor] = {}
        for item, ((_, vectors),) in results:
            pool.update(zip([item.cells["positive"], *item.cells["fixed"]], vectors, strict=True))
        places, passages = {passage: at for at, passage in enumerate(pool)}, torch.stack(list(pool.values()))
        copies = defaultdict(list)
        for passage, at in places.items():
            copies[_passage_key(passage)].append(at)
        losses, ranks = [], []
        for part in in_groups(results, _QUESTIONS_PER_PRODUCT):
            scores = score_scale(self.config) * torch.stack([result.outputs[0][0] for result in part]) @ passages.T
            is_right = torch.zeros_like(scores, dtype=torch.bool)
            for row, (item, _) in zip(is_right, part, strict=True):
                row[[at for key in item.notes.tolist() for at in copies.get(key, ())]] = True
            own = scores.gather(1, torch.tensor([[places[item.cells["positive"]]] for item, _ in part]))
            best, wrong = scores.where(is_right, -torch.inf).amax(1, keepdim=True), scores.where(~is_right, -torch.inf)
            losses.append(-F.log_softmax(torch.cat([own, wrong], dim=1), dim=1)[:, 0])
            ranks.append(1 + (wrong >= best).sum(1))  # A tie counts against the question.
        rank = torch.cat(ranks).double()
        metrics = {"loss": torch.cat(losses).mean().item(), "mrr": (1 / rank).mean().item()}
        metrics["rank"] = rank.mean().item() - 1
        for k in self.config.retriever_report_topk_accuracies or (1, 5, 20):
            metrics[f"top{k}_acc"] = 100 * (rank <= k).double().mean().item()
        spelled = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        logger.info("Among %d passages: %s", len(pool), spelled)
        return metrics


def _passage_key(passage: Passage) -> int:
    """The same text is a copy under any title."""
    title, text = passage
    return text_key(text if text.strip() else title)


def _dpr_rows(record: Record, tally: Tally) -> Iterator[TableRow]:
    def passages(key: str) -> list[Passage]:
        given = record.key(key).items() if record.has(key) else []
        return [(one.key("title").text() if one.has("title") else "", one.key("text").text()) for one in given]

    with tally.guard():
        question, _ = record.key("question").text(), record.key("positive_ctxs")
        if not (positives := passages("positive_ctxs")):
            tally.skip(f"{record.place}: has no positive passage")  # DPR's own files have such records.
            return
        negatives = {"hard": passages("hard_negative_ctxs"), "other": passages("negative_ctxs")}
        yield TableRow(record.place, {"question": question, "positive": positives[0], **negatives, "right": positives})


def _squad_rows(record: Record, tally: Tally) -> Iterator[TableRow]:
    """Yield a row per question. Its hard negatives are its article's other paragraphs that lack its answers."""
    questions, articles = list(squad_questions(record, tally)), defaultdict[str, dict[Passage, None]](dict)
    for one in questions:
        articles[one.title][one.title, one.context] = None
    for one in questions:
        if one.answers == []:
            tally.skip(f"{one.place}: its paragraph does not answer it")
            continue
        own, answers = (one.title, one.context), [text for text, _ in one.answers or ()]
        others = articles[one.title] if one.title else ()
        hard = [other for other in others if other != own and not any(text in other[1] for text in answers)]
        yield TableRow(
            one.place, {"question": one.question, "positive": own, "hard": hard, "other": [], "right": [own]}
        )
