"""The one search, which the command, the evaluation and the Python API share."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.config.retrieval import LookupConfig, TowerConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import in_groups
from tencentpretrain.data.tally import Tally
from tencentpretrain.retrieval.approximate import FaissSearch
from tencentpretrain.retrieval.index import Index, searched_text
from tencentpretrain.retrieval.ranking import FUSED_DEPTH, Ranking, best_matches, fuse, search_exactly
from tencentpretrain.retrieval.remembered import fitting_towers, with_remembered
from tencentpretrain.retrieval.reranker import Reranker
from tencentpretrain.retrieval.towers import QUERY, Towers

_QUERIES_PER_SCAN = 1024
_DEEPER = 4  # How many times as many passages are asked for, when they may be of too few documents.


class Searcher:
    """Finds the best passages of an index for queries. A model is opened when it is first needed."""

    def __init__(self, settings: Settings) -> None:
        self.index, self._settings = Index(settings.build(LookupConfig).index_path), settings
        self._faiss: dict[int, FaissSearch] = {}
        self._rerankers: dict[str, Reranker] = {}

    @functools.cached_property
    def towers(self) -> Towers:
        """This is the model that built the index."""
        return fitting_towers(with_remembered(self._settings, self.index), self.index)

    def __call__(self, queries: Iterable[str], config: LookupConfig, tally: Tally) -> Iterator[Ranking]:
        """Yield the best `top_k` rows for each query."""
        reranker = self._reranker(config.reranker_path) if config.reranker_path else None
        count = max(config.top_k, config.rerank_top) if reranker else config.top_k
        for group in in_groups(queries, _QUERIES_PER_SCAN):
            vectors = torch.empty(len(group), 0)
            if config.mode != "bm25":
                vectors = self.towers.vectors([("", query) for query in group], QUERY, tally)
            for query, ranking in zip(group, self.rank(group, vectors, config, count), strict=True):
                if reranker:
                    ranking = self._reranked(reranker, query, ranking, config.rerank_top)
                yield ranking[: config.top_k]
        if reranker:
            reranker.tally.warn_of_losses(reranker.name)
            reranker.tally = Tally()

    def hits(self, ranking: Ranking) -> list[dict[str, Any]]:
        """Spell out the rows of a ranking."""
        passages = ((score, self.index.passage(row)) for row, score in ranking)
        return [{"rank": rank, "score": score, **one._asdict()} for rank, (score, one) in enumerate(passages, 1)]

    def rank(self, queries: list[str], vectors: Tensor, config: LookupConfig, count: int) -> list[Ranking]:
        """Return the best `count` rows for each of the encoded queries, before any reranking."""
        if not config.per_document:
            return [ranking[:count] for ranking in self._best_rows(queries, vectors, config, count)]
        found: dict[int, Ranking] = {}
        depth = count
        while unsettled := [at for at in range(len(queries)) if at not in found]:
            depth *= _DEEPER
            rankings = self._best_rows([queries[at] for at in unsettled], vectors[unsettled], config, depth)
            for at, ranking in zip(unsettled, rankings, strict=True):
                own = self._best_of_each_document(ranking[:depth])
                if len(own) >= count or len(ranking) < depth:
                    found[at] = own[:count]
        return [found[at] for at in range(len(queries))]

    def _best_rows(self, queries: list[str], vectors: Tensor, config: LookupConfig, count: int) -> Iterator[Ranking]:
        if config.mode == "bm25":
            return (best_matches(self.index.bm25(query).scores, count) for query in queries)
        if config.mode == "dense":
            return iter(self._nearest(vectors, config, count))
        nearest = self._nearest(vectors, config, max(count, FUSED_DEPTH))
        return (
            fuse(self.index, query, vector, dense, self.index.bm25(query), config.bm25_weight)
            for query, vector, dense in zip(queries, vectors, nearest, strict=True)
        )

    def _nearest(self, vectors: Tensor, config: LookupConfig, count: int) -> list[Ranking]:
        if not config.faiss:
            return search_exactly(self.index, vectors, count)
        if config.faiss_probes not in self._faiss:
            self._faiss = {config.faiss_probes: FaissSearch(self.index, config.faiss_probes)}
        return self._faiss[config.faiss_probes](vectors, count)

    def _best_of_each_document(self, ranking: Ranking) -> Ranking:
        documents = self.index.document_ends.searchsorted([row for row, _ in ranking], "right").tolist()
        best: dict[int, tuple[int, float]] = {}
        for document, hit in zip(documents, ranking, strict=True):
            best.setdefault(document, hit)
        return list(best.values())

    def _reranker(self, path: str) -> Reranker:
        if path not in self._rerankers:
            self._rerankers = {path: Reranker(path, self._settings.build(TowerConfig).precision)}
        return self._rerankers[path]

    def _reranked(self, reranker: Reranker, query: str, ranking: Ranking, count: int) -> Ranking:
        """The rows after the first `count` keep their order, and get scores below those of the others."""
        rows = [row for row, _ in ranking]
        scores = reranker(query, [searched_text(self.index.passage(row)) for row in rows[:count]])
        reordered = sorted(zip(rows, scores, strict=False), key=lambda hit: -hit[1])
        return [*reordered, *((row, reordered[-1][1] - step) for step, row in enumerate(rows[count:], 1))]
