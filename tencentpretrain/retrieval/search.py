"""search.py."""

import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from tencentpretrain.config import groups
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.options import merged_options
from tencentpretrain.config.retrieval import LookupConfig, PrefixConfig, QueryConfig, TowerConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.beir import queries_file
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.json_text import as_cell
from tencentpretrain.retrieval.searcher import Searcher

logger = logging.getLogger(__name__)


def search(settings: Settings) -> None:
    """Write the best passages for each query as JSON Lines, in which any passage stays text."""
    config, reading, lookup = settings.build(QueryConfig), settings.build(ReadingConfig), settings.build(LookupConfig)
    tally = Tally(reading.skip_bad_rows)
    queries = _queries(config, reading, tally)
    searcher = Searcher(settings)
    if lookup.mode == "bm25":
        of_the_model = merged_options((TowerConfig, PrefixConfig, *groups.TOKENIZER, *groups.MODEL))
        settings.mark_needless([*of_the_model, "faiss", "faiss_probes"], "BM25 needs no vectors")
        settings.log_needless()
    lines = _result_lines(searcher, lookup, queries, tally)
    if config.output_path:
        with write_atomically(config.output_path) as file:
            file.writelines(line.encode() for line in lines)
    else:
        sys.stdout.writelines(lines)
    tally.log(config.queries_path or "--query")


def _result_lines(
    searcher: Searcher, config: LookupConfig, queries: list[dict[str, str]], tally: Tally
) -> Iterator[str]:
    for query, ranking in zip(queries, searcher((one["query"] for one in queries), config, tally), strict=True):
        if not ranking:
            logger.warning("No passage matches %r", query["query"][:80])
        for hit in searcher.hits(ranking):
            yield json.dumps(query | hit, ensure_ascii=False) + "\n"


def _queries(config: QueryConfig, reading: ReadingConfig, tally: Tally) -> list[dict[str, str]]:
    """Return each query as the keys with which its hits begin."""
    if (config.query is None) == (config.queries_path is None):
        raise InputError("give either --query or --queries_path")
    if config.queries_path is None:
        if not (text := (as_cell(config.query) or "").strip()):
            raise InputError("--query: is empty")
        tally.read += 1
        return [{"query": text}]
    path, queries = str(queries_file(Path(config.queries_path)) or config.queries_path), []
    for place, cells in read_table(path, ["question"], ["_id"], tally, reading, headless=True, implied=["answers"]):
        if not (text := cells["question"].strip()):
            tally.skip(f"{place}: the query is empty")
            continue
        tally.read += 1
        queries.append({"query": text, "query_id": cells["_id"]} if "_id" in cells else {"query": text})
    if not queries:
        raise InputError(f"{path}: is empty")
    return queries
