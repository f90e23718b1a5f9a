"""search.py, and the search that evaluation shares with it."""

import json
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import LookupConfig, QueryConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import in_groups
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.json_text import as_cell
from tencentpretrain.retrieval.approximate import FaissSearch
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.towers import QUERY, Towers

Hits = list[tuple[int, float]]
"""Rows of the index with their scores, best first."""

_QUERIES_PER_SCAN = 1024


class Searcher:
    """Finds the best passages of an index for queries, with the model that built it."""

    def __init__(self, settings: Settings) -> None:
        self.config = settings.build(LookupConfig)
        self.index, self.towers = Index(self.config.index_path), Towers(settings)
        if not self.towers.fit_index(self.index.about.get("query_model")):
            raise InputError(
                f"{self.index.path}: was built for another model than {self.towers.stored.name}, or with other "
                f"pooling; it came from {self.index.about.get('model_path')} as that was then. Build it again"
            )
        self._faiss = FaissSearch(self.index, self.config.faiss_probes) if self.config.faiss else None

    def __call__(self, queries: Iterable[str], count: int, tally: Tally) -> Iterator[Hits]:
        for group in in_groups(queries, _QUERIES_PER_SCAN):
            vectors = torch.cat(list(self.towers.encode((("", query) for query in group), QUERY, tally)))
            yield from self._faiss(vectors, count) if self._faiss else search_exactly(self.index, vectors, count)


def search_exactly(index: Index, queries: Tensor, count: int) -> list[Hits]:
    """Score every passage, a block at a time, and return the best `count` for each query."""
    scores, rows = queries.new_zeros(len(queries), 0), torch.zeros(len(queries), 0, dtype=torch.long)
    for start, block in index.blocks():
        best, places = (queries @ block.T).topk(min(count, len(block)))
        merged, order = torch.cat([scores, best], dim=1).sort(descending=True, stable=True)
        scores, rows = merged[:, :count], torch.cat([rows, start + places], dim=1).gather(1, order[:, :count])
    return [list(zip(*pair, strict=True)) for pair in zip(rows.tolist(), scores.tolist(), strict=True)]


def search(settings: Settings) -> None:
    """Write the best passages for each query as JSON Lines, in which any passage stays text."""
    config, reading = settings.build(QueryConfig), settings.build(ReadingConfig)
    tally = Tally(reading.skip_bad_rows)
    queries = _queries(config, reading, tally)
    lines = _result_lines(Searcher(settings), queries, tally)
    if config.output_path:
        with write_atomically(config.output_path) as file:
            file.writelines(line.encode() for line in lines)
    else:
        sys.stdout.writelines(lines)
    tally.log(config.queries_path or "--query")


def _result_lines(searcher: Searcher, queries: list[str], tally: Tally) -> Iterator[str]:
    for query, hits in zip(queries, searcher(queries, searcher.config.top_k, tally), strict=True):
        for rank, (row, score) in enumerate(hits, 1):
            result = {"query": query, "rank": rank, "score": score, **searcher.index.passage(row)._asdict()}
            yield json.dumps(result, ensure_ascii=False) + "\n"


def _queries(config: QueryConfig, reading: ReadingConfig, tally: Tally) -> list[str]:
    if (config.query is None) == (config.queries_path is None):
        raise InputError("give either --query or --queries_path")
    if config.queries_path is None:
        queries = [as_cell(config.query) or ""]
    else:
        rows = read_table(config.queries_path, ["question"], [], tally, reading, headless=True, implied=["answers"])
        queries = [row.cells["question"] for row in rows]
    if not any(query.strip() for query in queries):
        raise InputError(f"{config.queries_path or '--query'}: is empty")
    tally.read += len(queries)
    return [query.strip() for query in queries]
