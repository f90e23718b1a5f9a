"""Score rankings against relevance judgements, as trec_eval does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import QuestionsConfig
from tencentpretrain.data import beir
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.ranking import Ranking

DEEPEST_CUTOFF = 100
_MEASURES = {"ndcg@10": "nDCG@10", "recall@10": "R@10", "recall@100": "R@100", "mrr@10": "RR@10"}


class Files(NamedTuple):
    """Names the queries and their judgements."""

    queries: str
    qrels: str


def find_files(config: QuestionsConfig) -> Files | None:
    """Return the files, unless the questions come with answers instead. BEIR's folder has those of its test split."""
    path = Path(config.questions_path)
    queries = beir.queries_file(path)
    if config.qrels_path:
        return Files(str(queries or path), config.qrels_path)
    if queries:
        return Files(str(queries), str(beir.qrels_file(path, "test")))
    if path == beir.queries_file(path.parent) and (path.parent / "qrels").is_dir():
        return Files(str(path), str(beir.qrels_file(path.parent, "test")))
    return None


class TestSet:
    """Holds the queries that have judgements. A ranking has one row for each document."""

    def __init__(self, files: Files, index: Index, reading: ReadingConfig, tally: Tally) -> None:
        self._library, self._index = import_extra("ir_measures", "retrieval", "scoring by judgements"), index
        texts = beir.read_queries(files.queries, reading, tally)
        judgements = beir.read_qrels(files.qrels, reading, tally, texts)
        self._ids = index.document_ids()
        beir.check_documents(judgements, set(self._ids), index.path, "those count as not found")
        self._qrels: dict[str, dict[str, int]] = {}
        for place, query_id, document_id, grade in judgements:
            if self._qrels.setdefault(query_id, {}).setdefault(document_id, grade) != grade:
                raise InputError(f"{place}: judges {document_id!r} for the query {query_id!r} again, and otherwise")
        self.queries = {name: texts[name] for name in self._qrels}
        tally.read += len(self.queries)

    def score(self, rankings: Sequence[Ranking]) -> dict[str, float]:
        """Return each measure's mean over the queries, of which one without hits scores 0."""
        measures = {name: self._library.parse_measure(theirs) for name, theirs in _MEASURES.items()}
        means = self._library.calc_aggregate(list(measures.values()), self._qrels, self._run(rankings))
        return {name: means[measure] for name, measure in measures.items()}

    def write_run(self, path: str, rankings: Sequence[Ranking], tag: str) -> None:
        """Write TREC's six columns. Since spaces divide them, one in an id becomes %20."""
        with write_atomically(path) as file:
            for query_id, scores in self._run(rankings).items():
                for rank, (name, score) in enumerate(scores.items(), 1):
                    file.write(f"{_one_word(query_id)} Q0 {_one_word(name)} {rank} {score!r} {tag}\n".encode())

    def _run(self, rankings: Sequence[Ranking]) -> dict[str, dict[str, float]]:
        run = {}
        for query_id, ranking in zip(self.queries, rankings, strict=True):
            numbers = np.searchsorted(self._index.document_ends, [row for row, _ in ranking], "right") - 1
            run[query_id] = {self._ids[number]: score for number, (_, score) in zip(numbers, ranking, strict=True)}
        return run


def _one_word(name: str) -> str:
    return re.sub(r"\s", lambda space: quote(space[0]), name)
