"""Nested JSON as tasks bring it: a list of records, JSON Lines, or SQuAD's articles."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.header import first_lines, is_named_a_table, names_all
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.opening import Opened, open_shards
from tencentpretrain.data.source import Records, RowSource
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import as_cell, parse_json
from tencentpretrain.files.text import TextFile
from tencentpretrain.files.workbook import Workbook

QUESTION_KEYS = ("question", "context", "answers")


class Record(NamedTuple):
    """A JSON value that knows where it stands, so that a wrong shape gets a useful error."""

    place: str
    value: Any

    def has(self, key: str) -> bool:
        """Tell whether this is an object in which the key is not null."""
        return isinstance(self.value, dict) and self.value.get(key) is not None

    def key(self, name: str) -> "Record":
        """Return the value under a key that must be there."""
        if not self.has(name):
            raise InputError(f"{self.place}: expected an object with the key {name!r}")
        return Record(f"{self.place}.{name}", self.value[name])

    def items(self) -> list["Record"]:
        """Return the items of what must be a list."""
        if not isinstance(self.value, list):
            raise InputError(f"{self.place}: expected a list")
        return [Record(f"{self.place}[{number}]", value) for number, value in enumerate(self.value)]

    def text(self) -> str:
        """Return what must be a text or a number as text."""
        if (text := as_cell(self.value)) is None:
            raise InputError(f"{self.place}: is neither text nor a number")
        return text

    def texts(self) -> list[str]:
        """Return a list's items as texts. A lone text stands for a list of one."""
        return [item.text() for item in self.items()] if isinstance(self.value, list) else [self.text()]


def read_records(source: RowSource, reading: ReadingConfig, tally: Tally, keys: Sequence[str] = ()) -> Iterator[Record]:
    """Yield the rows of a table, the items of a list, the lines of JSON Lines, or the one object that the file is.

    A flat record has `keys`, of which it needs the first two. They are found under the source's own names.
    """
    for file in open_shards(source, reading):
        yield from _file_records(file, reading, tally, keys)


def _file_records(file: Opened, reading: ReadingConfig, tally: Tally, keys: Sequence[str]) -> Iterator[Record]:
    columns = Columns(file, keys[:2], keys[2:], reading, tally)
    if not keys:
        columns.log_needless_flags()
    if isinstance(file, Workbook) or (keys and isinstance(file, TextFile) and _is_delimited(file, columns)):
        if not keys:
            raise InputError(f"{file}: is a workbook, but this task's records are nested; it needs JSON")
        rows = read_table(file, keys[:2], [*keys[2:], "id", "title"], tally, reading)
        yield from (Record(f"{place}: $", cells) for place, cells in rows)
        return
    if isinstance(file, Records):
        records: Iterable[Record] = (Record(f"{place}: $", row) for place, row in file.read())
    else:
        records = _json_records(file, tally)
    for place, value in records:
        if keys and isinstance(value, dict):
            chosen = columns.of_record(value, place)
            if not (lack := columns.lack(chosen, value, "key")):
                tally.keep(map(value.get, columns.kept))
            elif columns.named.keys() - chosen.keys():
                tally.bad_row(f"{place}: {lack}")
                continue
            value = value | {ours: value[theirs] for ours, theirs in chosen.items()}
        yield Record(place, value)


def _is_delimited(file: TextFile, columns: Columns) -> bool:
    head = first_lines(file)
    if not head or head[0][1].lstrip().startswith(("{", "[")):
        return False
    return is_named_a_table(file) or names_all(head[0][1], columns)


def _json_records(file: TextFile, tally: Tally) -> Iterator[Record]:
    source = file.path
    lines = (line for _, line in file.lines(lambda _: None) if line.strip())
    if (first := next(lines, None)) is None:
        raise InputError(f"{source}: is empty")
    if next(lines, None) is None or not _is_json(first):
        whole = Record(f"{source}: $", parse_json(file.text(), source))
        yield from whole.items() if isinstance(whole.value, list) else [whole]
        return
    for number, line in file.lines(tally.bad_row):
        if line.strip():
            with tally.guard():
                yield Record(f"{source}:{number}: $", parse_json(line, source, number))


class SquadQuestion(NamedTuple):
    """A question with its passage and, if the file has them, its answers."""

    place: str
    id: str
    question: str
    title: str
    context: str
    answers: list[tuple[str, int | None]] | None  # Each with the place at which it starts; [] if it has none.


def squad_questions(record: Record, tally: Tally) -> Iterator[SquadQuestion]:
    """Yield the questions of a whole SQuAD file, or of one flat record as the datasets library writes them."""
    if record.has("context") and record.has("question"):
        with tally.guard():
            yield _question(record, record, record)
        return
    for article in record.key("data").items():
        for paragraph in article.key("paragraphs").items():
            for question in paragraph.key("qas").items():
                with tally.guard():
                    yield _question(article, paragraph, question)


def _question(article: Record, paragraph: Record, record: Record) -> SquadQuestion:
    answers = None
    if record.has("answers"):
        given = record.key("answers")
        if as_cell(given.value) is not None:  # A table's cell.
            texts, starts = [given.text()], []
        elif given.has("text"):  # Columns instead of rows.
            texts = given.key("text").texts()
            starts = [one.value for one in given.key("answer_start").items()] if given.has("answer_start") else []
        else:
            texts = [one.key("text").text() for one in given.items()]
            starts = [one.value.get("answer_start") for one in given.items()]
        pairs = zip_longest(texts, starts[: len(texts)])
        answers = [(text, start if type(start) is int else None) for text, start in pairs if text.strip()]
    if record.has("is_impossible") and record.key("is_impossible").value is True:
        answers = []  # Whatever plausible ones it lists.
    title = article.key("title").text().replace("_", " ") if article.has("title") else ""
    name = record.key("id").text() if record.has("id") else ""
    question, context = record.key("question").text(), paragraph.key("context").text()
    return SquadQuestion(record.place, name, question, title, context, answers)


def _is_json(line: str) -> bool:
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
