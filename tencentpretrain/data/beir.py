"""BEIR's layout: corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv in one folder."""

import logging
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.header import first_lines
from tencentpretrain.data.opening import open_source
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_TREC_LINE = re.compile(r"\s*(?P<query_id>\S+)\s+\S+\s+(?P<corpus_id>\S+)\s+(?P<score>-?\d+)\s*")
_GRADE = re.compile(r"(-?\d{1,6})(\.0*)?")


class Judgement(NamedTuple):
    """Says how relevant a document is to a query. A grade above 0 is relevant."""

    place: str
    query_id: str
    document_id: str
    grade: int


def corpus_file(folder: Path) -> Path | None:
    """Return the file of the documents, if the folder has this layout."""
    corpus, queries = _named(folder, "corpus"), queries_file(folder)
    if corpus is None or queries is None:
        return None
    return corpus if (folder / "qrels").is_dir() or all(".jsonl" in one.suffixes for one in (corpus, queries)) else None


def queries_file(folder: Path) -> Path | None:
    """Return the file of the queries, whatever its format."""
    return _named(folder, "queries")


def qrels_file(folder: Path, split: str) -> Path:
    """Return the judgements of a split, which the folder must have."""
    if path := _named(folder / "qrels", split):
        return path
    others = ", ".join(sorted(path.name for path in (folder / "qrels").glob("*"))) or "nothing"
    raise InputError(f"{folder}: has no qrels/{split}.tsv; qrels/ holds {others}")


def read_queries(path: str, reading: ReadingConfig, tally: Tally) -> dict[str, str]:
    """Return the text of each query by its id."""
    queries: dict[str, str] = {}
    for place, cells in read_table(path, ["question"], ["id", "_id", "query_id", "qid"], tally, reading):
        query = cells.pop("question").strip()
        if not cells:
            raise InputError(f"{place}: has no _id or id, by which the judgements could name the query")
        name = next(iter(cells.values())).strip()
        if not query:
            tally.bad_row(f"{place}: the query is empty")
        elif name in queries:
            tally.bad_row(f"{place}: the id {name!r} is used twice")
        else:
            queries[name] = query
    return queries


def read_qrels(path: str, reading: ReadingConfig, tally: Tally, queries: Container[str]) -> list[Judgement]:
    """Read a table of query-id, corpus-id and score, or TREC's four columns. Each must be of one of the `queries`."""
    judgements = []
    for place, cells in _qrels_rows(path, reading, tally):
        query_id, document_id = cells["query_id"].strip(), cells["corpus_id"].strip()
        if not (grade := _GRADE.fullmatch(cells["score"].strip())):
            tally.bad_row(f"{place}: the score {cells['score'][:40]!r} is no whole number")
        elif query_id not in queries:
            tally.bad_row(f"{place}: names the query {query_id!r}, which the file of queries lacks")
        else:
            judgements.append(Judgement(place, query_id, document_id, int(grade[1])))
    if not any(one.grade > 0 for one in judgements):
        raise InputError(f"{path}: calls no document relevant")
    return judgements


def check_documents(judgements: list[Judgement], documents: Container[str], holder: object, fate: str) -> None:
    """Warn of judged documents that `holder` lacks, as published sets have a few. Many mean the wrong files."""
    if unknown := [one for one in judgements if one.document_id not in documents]:
        message = (
            f"{unknown[0].place}: names the document {unknown[0].document_id!r}, which {holder} lacks; "
            f"{len(unknown)} of {len(judgements)} judgements name unknown documents"
        )
        if 2 * len(unknown) > len(judgements):
            raise InputError(message)
        logger.warning("%s, and %s", message, fate)


def _qrels_rows(path: str, reading: ReadingConfig, tally: Tally) -> Iterator[TableRow]:
    file = open_source(path, reading)
    if isinstance(file, TextFile) and any(_is_trec(line) for _, line in first_lines(file)[:1]):
        for number, line in file.lines(tally.bad_row):
            if found := _TREC_LINE.fullmatch(line):
                yield TableRow(f"{file}:{number}", found.groupdict())
            elif line.strip():
                tally.bad_row(f"{file}:{number}: expected a query's id, 0, a document's id and a score")
    else:
        unnamed = ReadingConfig(literal_quotes=reading.literal_quotes)  # The column flags are about the queries.
        yield from read_table(file, ["query_id", "corpus_id", "score"], [], tally, unnamed, headless=True)


def _is_trec(line: str) -> bool:
    return bool(_TREC_LINE.fullmatch(line)) and line.strip().count("\t") != 2  # An id between tabs may have a space.


def _named(folder: Path, stem: str) -> Path | None:
    return min((path for path in folder.glob(f"{stem}.*") if path.is_file()), default=None)
