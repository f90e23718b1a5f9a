"""The target of retrievers: each query must pick its passage out of those of all ranks.

A batch has a query per example in `src_0`. In `src_1` it has each example's own passage, then any hard negatives.
There is a label `ict` per query and `passages` per passage. Another right passage is no negative; see matches.py.
"""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Batch, LossTerm, Terms
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.dense import DenseLayers
from tencentpretrain.runtime import distributed
from tencentpretrain.targets.base import Read, Target
from tencentpretrain.targets.matches import other_matches


def score_scale(config: ModelConfig) -> float:
    """Return the factor that turns the product of a query and a passage into a logit."""
    if config.retriever_temperature:
        return 1 / config.retriever_temperature
    return 1 / math.sqrt(config.side(0).require("hidden_size")) if config.retriever_score_scaling else 1.0


class IctTarget(Target):
    """Scores queries against passages by the products of their vectors."""

    terms = ("ict",)
    belongs_to_a_task = True
    compares_examples = True
    stored_as: ClassVar[dict[str, str]] = {"dense": "dense"}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        sides = [config.side(0), config.side(1)]
        widths, size = [side.require("hidden_size") for side in sides], config.biencoder_projection_dim
        if widths[0] != widths[1] and config.dense_sizes:
            raise InputError(f"towers of hidden_size {widths[0]} and {widths[1]} cannot share dense_sizes")
        self.dense = DenseLayers(config, widths[0])
        if config.dense_sizes:
            widths = [config.dense_sizes[-1]] * 2
        if widths[0] != widths[1] and not size:
            raise InputError(f"towers of hidden_size {widths[0]} and {widths[1]} need biencoder_projection_dim")
        self.poolings = [side.pooling for side in sides]
        with torch.random.fork_rng(devices=[]):  # Towers that start as one model get the same projection, too.
            self.query_projection = nn.Linear(widths[0], size) if size else nn.Identity()
        is_own = size and not config.tie_weights
        self.context_projection = nn.Linear(widths[1], size) if is_own else self.query_projection

    def reads(self, batch: Batch) -> list[Read]:
        return [Read(f"src_{side}", None, self.poolings[side]) for side in (0, 1)]

    def vectors(self, pooled: Tensor, side: int) -> Tensor:
        """Turn the pooled states of queries (side 0) or passages (side 1) into the fp32 vectors that are compared."""
        vectors = (self.query_projection, self.context_projection)[side](self.dense(pooled)).float()
        return F.normalize(vectors, dim=1) if self.config.retriever_temperature else vectors

    def logits(self, batch: Batch, states: list[Tensor]) -> dict[str, Tensor]:
        """Return the vectors, whose products times `score_scale` are the logits."""
        return {"queries": self.vectors(states[0], 0), "passages": self.vectors(states[1], 1)}

    def loss(self, batch: Batch, states: list[Tensor]) -> Terms:
        real = slice(0 if batch.is_filler else None)
        queries, own_passages = (vectors[real] for vectors in self.logits(batch, states).values())
        asked, offered = batch.labels["ict"], batch.labels["passages"]
        passages, start = distributed.gather_rows(own_passages)
        answers = start + torch.searchsorted(offered.rows, asked.rows[real])[:, None]
        is_false_negative = other_matches(batch, "ict", answers[:, 0], len(passages))
        with torch.autocast(queries.device.type, enabled=False):  # Close scores would tie in 16 bits.
            scores = (score_scale(self.config) * queries @ passages.T).masked_fill(is_false_negative, -torch.inf)
        ranks = (scores >= scores.gather(1, answers)).sum(1)  # A tie counts against the query.
        hits = torch.stack([(ranks <= k).sum() for k in (1, *self.config.retriever_report_topk_accuracies)])
        return {"ict": LossTerm(F.cross_entropy(scores, answers[:, 0], reduction="sum"), len(queries), hits)}
