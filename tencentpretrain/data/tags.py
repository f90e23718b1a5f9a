"""Sequences of tags: CoNLL's columns, and the schemes that spell entities with them."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise

from tencentpretrain.data.header import first_lines, has_header, is_named_a_table, names_all
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.table import ListCell, TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_list import is_json_list
from tencentpretrain.files.text import TextFile

_CONLLU_COLUMNS = 10
_WORD_COLUMNS = {"id", "word", "words", "token", "tokens", "text", "sentence"}
_TAG_COLUMNS = {"pos", "chunk", "tag", "tags", "label", "labels", "ner", "ner_tags"}
_TWO_LISTS = re.compile(r"\S+( \S+)+\t\S+( \S+)+ ?")
_NEITHER = "has no header with text_a, and is not in CoNLL's columns either"


def words_of(cell: str) -> list[str]:
    """Split a cell into words. Only a plain space separates, since another kind may itself be a token."""
    return cell.items if isinstance(cell, ListCell) else [word for word in cell.split(" ") if word]


def is_conll(file: TextFile, columns: Columns) -> bool:
    """Tell whether the file has CoNLL's columns. Anything else has a header that names the text, or is JSON."""
    head = first_lines(file)
    if not _may_lack_a_header(file, head, columns):
        return False
    if any(has_header(line, "text_a", least=1) for _, line in head):
        return False
    # CoNLL's columns may stand under a header such as text and label too, but then each cell is one word.
    has_phrases = len(head[0][1].split()) == 1 or any(" " in line.strip() and "\t" in line for _, line in head)
    return not (has_phrases and names_all(head[0][1], columns, least=1))


def is_plain_text(file: TextFile, columns: Columns) -> bool:
    """Tell whether the file is neither JSON nor a table, by its name or by its header."""
    head = first_lines(file)
    if not _may_lack_a_header(file, head, columns):
        return False
    return not is_named_a_table(file) and not names_all(head[0][1], columns, least=1)


def _may_lack_a_header(file: TextFile, head: Sequence[tuple[int, str]], columns: Columns) -> bool:
    """It has lines, is no JSON, and no flag names a column of it."""
    return bool(head) and not (head[0][1].lstrip().startswith('{"') or is_json_list(file) or columns.named)


def read_conll(file: TextFile, tally: Tally, known_tags: Collection[str] | None) -> Iterator[TableRow]:
    """Read a word per line with its tag in the last column, and a blank line between sentences.

    With `known_tags` the tags are not read. They only tell columns from a sentence per line.
    """
    word_column = None
    for lines in _sentences(file, tally):
        place, rows = f"{file.path}:{lines[0][0]}", [columns for _, columns in lines]
        width = max(2 if known_tags is None else 1, *map(len, rows))
        if width == _CONLLU_COLUMNS and rows[0][0][0] == "1":
            raise InputError(f"{place}: is CoNLL-U; keep only the columns of the word and of its tag")
        is_prose = known_tags is not None and width > 1 and not any(row[-1] in known_tags for row in rows if row[1:])
        if width > _CONLLU_COLUMNS or is_prose:
            raise InputError(f"{place}: {_NEITHER}")
        if known_tags is None and (short := [number for number, columns in lines if len(columns) < width]):
            expected = f"a word and its tag in {width} columns, or a header text_a and label"
            tally.bad_row(f"{file.path}:{short[0]}: expected {expected}")
            continue
        if word_column is None:  # The first column may count the words.
            counts = (list(map(str, range(first, first + len(rows)))) for first in (0, 1))
            word_column = int(min(map(len, rows)) > 2 and [row[0] for row in rows] in counts)
        cells = {"text_a": ListCell.of([row[min(word_column, len(row) - 1)] for row in rows])}
        if known_tags is None:
            cells["label"] = ListCell.of([row[-1] for row in rows])
        yield TableRow(place, cells)


def _sentences(file: TextFile, tally: Tally) -> Iterator[list[tuple[int, list[str]]]]:
    """Yield each sentence's line numbers and columns, without the header, comments and document marks."""
    is_first = True
    for is_text, group in groupby(file.lines(tally.bad_row), lambda line: bool(line[1].strip(" \t"))):
        texts = list(group) if is_text else []
        lines = [(number, words_of(line.replace("\t", " "))) for number, line in texts]
        if lines and is_first:
            is_first, names = False, [name.lower() for name in lines[0][1]]
            if len(names) > 1 and {*names} <= _WORD_COLUMNS | _TAG_COLUMNS:
                del lines[0]
            if names in (["text"], ["sentence"]) or any(_TWO_LISTS.fullmatch(line) for _, line in texts):
                raise InputError(f"{file.path}:{texts[0][0]}: {_NEITHER}")
        lines = [line for line in lines if line[1][0] != "-DOCSTART-"]
        while lines and lines[0][1][0] == "#" and len(lines[0][1]) != len(lines[-1][1]):  # A comment above.
            del lines[0]
        if lines:
            yield lines


def is_strict_bio(tags: Sequence[str]) -> bool:
    """Tell whether there are only B, I and O tags, and every entity begins with a B."""
    return all(tag == "O" or tag[0] in "BI" for tag in tags) and repair_bio(tags) == list(tags)


def repair_bio(tags: Sequence[str]) -> list[str]:
    """Turn each I that continues no entity of its type into a B."""
    return [
        f"B{tag[1:]}" if tag[0] == "I" and (before == "O" or before[1:] != tag[1:]) else tag
        for before, tag in pairwise(["O", *tags])
    ]


def as_iobes(tag: str) -> str:
    """Spell a tag of BMES or BILOU with the letters that seqeval knows."""
    return {"M": "I", "L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:] if tag[1:2] in ("", "-", "_") else "O"
