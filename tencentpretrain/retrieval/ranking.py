"""Rank the passages of an index for a query: by vectors, by words, or by both."""

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.retrieval.bm25 import Matches
from tencentpretrain.retrieval.index import Index, searched_text
from tencentpretrain.retrieval.terms import holds_phrase, words_of

Ranking = list[tuple[int, float]]
"""Rows of the index with their scores, best first."""

FUSED_DEPTH = 100
_SHORTEST_QUOTATION = 4


def search_exactly(index: Index, queries: Tensor, count: int) -> list[Ranking]:
    """Score every passage, a block at a time, and return the best `count` for each query."""
    scores, rows = queries.new_zeros(len(queries), 0), torch.zeros(len(queries), 0, dtype=torch.long)
    for start, block in index.blocks():
        best, places = (queries @ block.T).topk(min(count, len(block)))
        merged, order = torch.cat([scores, best], dim=1).sort(descending=True, stable=True)
        scores, rows = merged[:, :count], torch.cat([rows, start + places], dim=1).gather(1, order[:, :count])
    return [list(zip(*pair, strict=True)) for pair in zip(rows.tolist(), scores.tolist(), strict=True)]


def best_matches(scores: np.ndarray, count: int) -> Ranking:
    """Return the best rows by BM25, without those that share no term with the query. A tie keeps their order."""
    rows = np.flatnonzero(scores)
    if len(rows) > count:
        rows = rows[scores[rows] >= np.partition(scores[rows], -count)[-count]]
    rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]
    return list(zip(rows.tolist(), scores[rows].tolist(), strict=True))


def fuse(index: Index, query: str, vector: Tensor, dense: Ranking, matches: Matches, bm25_weight: float) -> Ranking:
    """Rank the best rows of both kinds by a weighted mean of both scores. Quoting the query adds 1.

    Each kind's best row scores 1 and its hundredth 0. Unlike a fusion of ranks, that keeps the lead of a clear winner.
    """
    lexical = best_matches(matches.scores, max(FUSED_DEPTH, len(dense)))
    quoting = _rows_that_quote(index, query, matches)
    products = dict(dense)
    others = sorted({*dict(lexical), *quoting} - products.keys())
    products.update(zip(others, (index.vectors_at(others) @ vector).tolist(), strict=True))
    rows = np.array(sorted(products))
    if not len(rows):
        return []
    if len(lexical) < min(FUSED_DEPTH, len(index)):
        lexical.append((-1, 0.0))  # The hundredth shares no term.
    scores = bm25_weight * _scaled(matches.scores[rows], lexical)
    scores += (1 - bm25_weight) * _scaled(np.array([products[row] for row in rows.tolist()]), dense)
    is_quoting = np.isin(rows, quoting)
    scores[is_quoting] = 1 + scores[is_quoting].clip(min=0)
    order = np.argsort(-scores, kind="stable")
    return list(zip(rows[order].tolist(), scores[order].tolist(), strict=True))


def _scaled(scores: np.ndarray, ranking: Ranking) -> np.ndarray:
    best = [score for _, score in ranking[:FUSED_DEPTH]]
    if not best:
        return np.zeros(len(scores))
    if best[0] == best[-1]:
        return (scores >= best[0]).astype(float)
    return (scores.astype(float) - best[-1]) / (best[0] - best[-1])


def _rows_that_quote(index: Index, query: str, matches: Matches) -> list[int]:
    if len(phrase := words_of(query)) < _SHORTEST_QUOTATION:
        return []
    candidates = best_matches(matches.scores * matches.has_all_terms, FUSED_DEPTH)
    return [row for row, _ in candidates if holds_phrase(searched_text(index.passage(row)), phrase)]
