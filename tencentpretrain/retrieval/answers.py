"""Questions with their answers, and whether a passage holds one, by the rules of DPR and Megatron."""

import ast
import contextlib
import functools
import json
import logging
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.header import has_header
from tencentpretrain.data.opening import open_source
from tencentpretrain.data.table import ListCell, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.json_list import is_json_list
from tencentpretrain.files.json_text import as_cell
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_LONGEST_LIST = 100_000  # Python's parser may crash on a far longer one.
_PATTERN_SECONDS = 5


class Question(NamedTuple):
    """A question holds its accepted answers, and its place in the file for messages."""

    place: str
    text: str
    answers: list[str]


def read_questions(path: str, reading: ReadingConfig, tally: Tally) -> list[Question]:
    """Read a table of questions, each with a list of answers."""
    # Without a name above it, only its being a list shows that a column holds the answers.
    file, questions, may_be_bare = open_source(path, reading), [], True
    if isinstance(file, TextFile) and reading.label_column is None:
        first = next((line for _, line in file.lines(lambda _: None) if line.strip()), "")
        may_be_bare = has_header(first, "answers") or first.lstrip().startswith("{") or is_json_list(file)
    for place, cells in read_table(file, ["question", "answers"], [], tally, reading, ["answers"], headless=True):
        answers = _answers_in(cells["answers"], may_be_bare)
        if answers is None:
            tally.bad_row(f"""{place}: expected a list of answers such as ["Paris"], not {cells["answers"][:40]!r}""")
        elif not cells["question"].strip():
            tally.bad_row(f"{place}: the question is empty")
        else:
            tally.read += 1
            questions.append(Question(place, cells["question"].strip(), answers))
            if not all(answer.strip() for answer in answers):
                logger.warning("%s: has an empty answer, which every passage holds", place)
    if not questions:
        raise InputError(f"{path}: has no question")
    return questions


def _answers_in(cell: str, may_be_bare: bool) -> list[str] | None:
    """Parse a list as JSON or Python writes it, without ever running it, or take one bare answer."""
    if isinstance(cell, ListCell):
        return cell.items
    if not (cell := cell.strip()).startswith("["):
        return [cell] if cell and may_be_bare else None
    if len(cell) > _LONGEST_LIST:
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # Patterns are full of escapes that Python does not know.
                values = parse(cell)
            answers = [answer for answer in map(as_cell, values) if answer is not None]
            return answers if len(answers) == len(values) else None
    return None


def matcher(question: Question, kind: str) -> Callable[[str], bool]:
    """Return a function that tells whether a passage's text holds an answer."""
    if kind == "string":
        spelled = list(map(_spelled, question.answers))
        return lambda text: any(answer in _spelled(text) for answer in spelled)
    regex, patterns = _regex(), []
    for answer in question.answers:
        try:
            patterns.append(regex.compile(unicodedata.normalize("NFD", answer), regex.IGNORECASE | regex.MULTILINE))
        except (regex.error, RecursionError):
            logger.warning("%s: %r is no regular expression, and so matches nothing", question.place, answer)

    def matches(text: str) -> bool:
        try:
            return any(one.search(unicodedata.normalize("NFD", text), timeout=_PATTERN_SECONDS) for one in patterns)
        except TimeoutError:
            raise InputError(f"{question.place}: its pattern takes over {_PATTERN_SECONDS} s on one passage") from None

    return matches


@functools.lru_cache(maxsize=1 << 14)
def _spelled(text: str) -> str:
    """Put each token between spaces, so that a run of tokens is a substring."""
    tokens = _regex().findall(r"[\p{L}\p{N}\p{M}]+|[^\p{Z}\p{C}]", unicodedata.normalize("NFD", text))
    return "".join(f" {token.lower()} " for token in tokens)


def _regex() -> Any:
    return import_extra("regex", "retrieval", "matching answers")
