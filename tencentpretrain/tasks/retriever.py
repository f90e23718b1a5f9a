"""Supervised training of a retriever on questions with their passages, as in DPR."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config.tasks import RetrieverConfig
from tencentpretrain.data.example import Answers, Example, Text, in_groups
from tencentpretrain.data.matches import text_key, wanted_keys
from tencentpretrain.data.passages import retrieval_example
from tencentpretrain.data.sentences import SIDES, SentenceReader
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.prefixes import sentence_with_prefixes
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets.retrieval import score_scale
from tencentpretrain.tasks.base import Cells, Item, Result, RunExamples, Task
from tencentpretrain.tasks.mining import hardest_negatives
from tencentpretrain.tasks.retriever_rows import Passage, corpus_of, judged_rows, judged_split, record_rows

logger = logging.getLogger(__name__)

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
        self._sentence = sentence_with_prefixes(source)
        self._questions, self._passages = (SentenceReader(self.tokenizer, self._sentence, name) for name in SIDES)
        self._negatives_num = tuning.train_hard_neg if tuning.train_with_neg else 0
        self._corpora: dict[Path, dict[str, Passage]] = {}
        self._minable: dict[Passage, None] = {}
        if not tuning.train_hard_neg:
            self.settings.mark_needless(["train_with_neg"], "--train_hard_neg is 0")
        if not (tuning.dev_path or tuning.test_path):
            self.settings.mark_needless(["val_av_rank_hard_neg", "val_av_rank_other_neg"], "there is no --dev_path")

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        pooled: set[Passage] = set()
        # A question may come in several rows. They share one set, which is whole by the time that they are encoded.
        right_keys = defaultdict[int, set[int]](set)
        for place, cells in self._source_rows(path, split, tally):
            if split == "train" and self._tuning.hard_negatives:
                self._minable |= dict.fromkeys([*cells["right"], *cells["hard"], *cells["other"]])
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

    def _source_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        if not (judged := judged_split(path, split)):
            return record_rows(path, self.reading, tally)
        if (folder := judged.folder.resolve()) not in self._corpora:
            self._corpora[folder] = corpus_of(judged, self.reading)
        if split == "train" and self._tuning.hard_negatives:
            self._minable |= dict.fromkeys(self._corpora[folder].values())
        return judged_rows(judged, self._corpora[folder], self.reading, tally)

    def about(self) -> CheckpointAbout:
        return super().about() | {"sentence": self._sentence} if self._sentence else super().about()

    def adapt_to(self, items: dict[str, list[Item]]) -> None:
        self.other_metrics = ("rank", *(f"top{k}_acc" for k in self._cutoffs))

    @property
    def _cutoffs(self) -> Sequence[int]:
        return self.config.retriever_report_topk_accuracies or (1, 5, 20)

    def start_splits(self) -> Sequence[str]:
        return ["train"] if self._tuning.hard_negatives else []

    def start_outputs(self, items: Sequence[Item], run: RunExamples) -> list[Any]:
        """Return each question's mined negatives. A resumed run may list the passages otherwise, so they are texts."""
        pool, blank = list(self._minable), self._encode(("", ""), Tally())
        logger.info("Mining hard negatives among %d passages", len(pool))

        def example(question: str, passage: Passage | None, _: object) -> Example:
            asked = self._questions.passage("", question, self.seq_length, Tally())
            return retrieval_example(
                asked, [self._encode(passage, Tally()) if passage else blank], wanted_keys([0]), [[0]]
            )

        passages = torch.cat([own for _, own in run([functools.partial(example, "", one) for one in pool])])
        asked = run([functools.partial(example, item.cells["question"], None) for item in items])
        places, copies = _places_of(pool)
        positives = [places[item.cells["positive"]] for item in items]
        right = [[at for key in item.notes.tolist() for at in copies.get(key, ())] for item in items]
        questions = torch.stack([own for own, _ in asked])
        found = hardest_negatives(questions, passages, positives, right, self._tuning.hard_negatives)
        return [[list(pool[at]) for at in own] for own in found]

    def take_start(self, item: Item, outputs: Sequence[Any]) -> None:
        item.cells["mined"] = list(map(tuple, outputs))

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
            negatives = [*islice(wrong, self._negatives_num), *cells.get("mined", ())]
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
        (places, copies), passages = _places_of(pool), torch.stack(list(pool.values()))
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
        for k in self._cutoffs:
            metrics[f"top{k}_acc"] = 100 * (rank <= k).double().mean().item()
        spelled = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        logger.info("Among %d passages: %s", len(pool), spelled)
        return metrics


def _passage_key(passage: Passage) -> int:
    """The same text is a copy under any title."""
    title, text = passage
    return text_key(text if text.strip() else title)


def _places_of(pool: Iterable[Passage]) -> tuple[dict[Passage, int], dict[int, list[int]]]:
    """Return the place of each passage, and those of all copies by their key."""
    places, copies = {passage: at for at, passage in enumerate(pool)}, defaultdict(list)
    for passage, at in places.items():
        copies[_passage_key(passage)].append(at)
    return places, copies
