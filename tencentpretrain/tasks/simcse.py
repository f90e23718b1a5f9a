"""Sentence vectors by contrast (Gao et al. 2021): a text must find itself under other dropout, or its partner."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tencentpretrain.batch import Batch, Metrics, Terms
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config.settings import Source
from tencentpretrain.config.tasks import SimcseConfig
from tencentpretrain.data.example import Answers, Example
from tencentpretrain.data.labels import parse_number
from tencentpretrain.data.matches import match_labels, text_key, wanted_keys
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.layers.cross_entropy import cross_entropy
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.runtime import distributed
from tencentpretrain.targets.matches import other_matches
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task
from tencentpretrain.tasks.regression import correlations

logger = logging.getLogger(__name__)


class SimcseTask(Task):
    """Trains sentence vectors, and is scored by how well the cosines of pairs follow their labels."""

    name = "simcse"
    target = "vector"
    metric = "spearman"
    other_metrics = ("pearson",)
    scorer = "scipy.stats"
    inputs = ("text_a", "text_b")
    has_general_head = True

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        # By a training text's key: itself, and every text that it is paired with.
        self._wanted: dict[int, Answers] = {}

    def choose_towers(self) -> dict[str, Any]:
        if sentence := self.source.about.get("sentence"):
            self.settings.add(Source.DERIVED, sentence, self.source.stored[0])
        return super().choose_towers()

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        if split != "train":
            return super().labelled_rows(path, split, tally)
        return read_table(path, ["text_a"], ["text_b"], tally, self.reading)

    def learn(self, tables: dict[str, Table]) -> None:
        if any("text_b" in row.cells for row in tables["train"].rows):
            logger.info("%s: every pair counts as a match, whatever its label", tables["train"].name)
        elif not self.source.described.dropout:
            raise InputError(f"{tables['train'].name}: has no text_b, and without dropout a text equals itself")
        partners = defaultdict[int, set[int]](set)
        for _, cells in tables["train"].rows:
            if "text_b" in cells:
                pair = text_key(cells["text_a"]), text_key(cells["text_b"])
                for key in pair:
                    partners[key].update(pair)
        self._wanted = {key: wanted_keys(keys) for key, keys in partners.items()}

    def about(self) -> CheckpointAbout:
        sentence = {"normalize": False} | self.source.about.get("sentence", {})
        sentence |= {"pooling": self.config.pooling, "seq_length": self.seq_length}
        if self.config.dense_sizes:
            sentence |= {"dense_sizes": [*self.config.dense_sizes], "dense_acts": [*self.config.dense_acts]}
        if "similarity" in sentence:
            sentence["similarity"] = "cosine"  # What it is trained for here.
        return super().about() | {"sentence": sentence}

    def encode(self, cells: Cells, tally: Tally) -> Item:
        framed = [self.frame_sentence(cells[column], tally) for column in self.inputs if column in cells]
        tally.truncated += any(was_cut for _, was_cut in framed)
        gold = parse_number(cells["label"]) if "label" in cells else None
        first, second = text_key(cells["text_a"]), text_key(cells.get("text_b") or cells["text_a"])
        wanted = self._wanted[first] if gold is None and first in self._wanted else wanted_keys([first, second])
        labels = {"vector": Answers.of_sequence(0), **match_labels(wanted, [[second]])}
        return Item(cells, [Example({"src": [framed[0][0], framed[-1][0]]}, labels)], gold)

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        """Score each first text against the second texts of all ranks, but for its copies and its other partners."""
        vectors = F.normalize(model(batch, predict=True)["vector"].float())
        if batch.is_filler:
            vectors = vectors[:0]
        firsts, (seconds, start) = vectors[0::2], distributed.gather_rows(vectors[1::2])
        with torch.autocast(vectors.device.type, enabled=False):
            logits = firsts @ seconds.T / self.group(SimcseConfig).temperature
        partners = start + torch.arange(len(firsts), device=firsts.device)
        is_right_too = other_matches(batch, "vector", partners, len(seconds))
        return {"vector": cross_entropy(logits.masked_fill(is_right_too, -torch.inf), partners)}

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        vectors = self.logits(model, batch)["vector"]
        return F.cosine_similarity(vectors[0::2], vectors[1::2]).tolist()

    def decode(self, result: Result) -> float:
        return result.outputs[0]

    def score(self, results: Sequence[Result]) -> Metrics:
        return correlations(list(map(self.decode, results)), [result.item.notes for result in results])
