"""What a retriever trains on: DPR's and SQuAD's records, tables of pairs, and BEIR's judgements."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data import beir
from tencentpretrain.data.collection import read_documents
from tencentpretrain.data.records import QUESTION_KEYS, Record, read_records, squad_questions
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally

Passage = tuple[str, str]  # Title and text.

_KEYS = (*QUESTION_KEYS, "negative")


class Judged(NamedTuple):
    """Names the files of one split in BEIR's layout."""

    folder: Path
    qrels: Path


def judged_split(source: RowSource, split: str) -> Judged | None:
    """Return the files, if the source is BEIR's folder or one of its qrels."""
    path = Path(str(source)).absolute()
    if beir.corpus_file(path):
        return Judged(Path(str(source)), beir.qrels_file(Path(str(source)), split))
    if path.parent.name == "qrels" and beir.corpus_file(path.parents[1]):
        return Judged(path.parents[1], Path(str(source)))
    return None


def corpus_of(judged: Judged, reading: ReadingConfig) -> dict[str, Passage]:
    """Return the folder's documents by their ids."""
    documents = read_documents([str(judged.folder)], reading, Tally(reading.skip_bad_rows))
    return {document.id: (document.title, document.text.strip()) for document in documents}


def judged_rows(judged: Judged, corpus: dict[str, Passage], reading: ReadingConfig, tally: Tally) -> Iterator[TableRow]:
    """Yield a row for each relevant document. Those that were judged and found not relevant are hard negatives."""
    queries = beir.read_queries(str(beir.queries_file(judged.folder)), reading, tally)
    judgements = beir.read_qrels(str(judged.qrels), reading, tally, queries)
    beir.check_documents(judgements, corpus, beir.corpus_file(judged.folder), "those are left out")
    wrong = defaultdict(list)
    for one in judgements:
        if one.grade <= 0 and one.document_id in corpus:
            wrong[one.query_id].append(corpus[one.document_id])
    for place, query_id, document_id, _ in (one for one in judgements if one.grade > 0):
        if document_id in corpus:
            yield _row(place, queries[query_id], [corpus[document_id]], wrong[query_id])
        else:
            tally.drop()


def record_rows(source: RowSource, reading: ReadingConfig, tally: Tally) -> Iterator[TableRow]:
    """Yield a row for each question of a JSON file or a table."""
    for record in read_records(source, reading, tally, _KEYS):
        if record.has("data") or record.has("context"):
            yield from _squad_rows(record, tally)
        else:
            yield from _dpr_rows(record, tally)


def _row(
    place: str, question: str, positives: list[Passage], hard: list[Passage], other: list[Passage] | None = None
) -> TableRow:
    cells = {"question": question, "positive": positives[0], "hard": hard, "other": other or [], "right": positives}
    return TableRow(place, cells)


def _dpr_rows(record: Record, tally: Tally) -> Iterator[TableRow]:
    def passages(key: str) -> list[Passage]:
        given = record.key(key).items() if record.has(key) else []
        return [(one.key("title").text() if one.has("title") else "", one.key("text").text()) for one in given]

    with tally.guard():
        question, _ = record.key("question").text(), record.key("positive_ctxs")
        if not (positives := passages("positive_ctxs")):
            tally.skip(f"{record.place}: has no positive passage")  # DPR's own files have such records.
            return
        yield _row(record.place, question, positives, passages("hard_negative_ctxs"), passages("negative_ctxs"))


def _squad_rows(record: Record, tally: Tally) -> Iterator[TableRow]:
    """A question's hard negatives are its row's own, or its article's other paragraphs that lack its answers."""
    questions, articles = list(squad_questions(record, tally)), defaultdict[str, dict[Passage, None]](dict)
    for one in questions:
        articles[one.title][one.title, one.context] = None
    given = record.key("negative").texts() if record.has("negative") else []
    for one in questions:
        if one.answers == []:
            tally.skip(f"{one.place}: its paragraph does not answer it")
            continue
        own, answers = (one.title, one.context), [text for text, _ in one.answers or ()]
        others = articles[one.title] if one.title else ()
        hard = [other for other in others if other != own and not any(text in other[1] for text in answers)]
        yield _row(one.place, one.question, [own], hard + [("", text) for text in given if text.strip()])
