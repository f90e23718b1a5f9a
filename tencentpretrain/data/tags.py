"""Sequences of tags: CoNLL's columns, and the schemes that spell entities with them."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from tencentpretrain.data.table import ListCell, TableRow, first_lines, has_header
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile

_MOST_COLUMNS = 10


def words_of(cell: str) -> list[str]:
    """Only a plain space separates, since another kind may itself be a token."""
    return cell.items if isinstance(cell, ListCell) else [word for word in cell.split(" ") if word]


def is_conll(file: TextFile) -> bool:
    """Anything else has a header with text_a, or is JSON Lines."""
    head = first_lines(file)
    return (
        bool(head)
        and not head[0][1].lstrip().startswith('{"')
        and not any(has_header(line, "text_a", least=1) for _, line in head)
    )


def read_conll(file: TextFile, tally: Tally, labelled: bool) -> Iterator[TableRow]:
    """A word per line with its tag in the last column, and a blank line between sentences."""
    for is_text, group in groupby(file.lines(tally.bad_row), lambda line: bool(line[1].strip(" \t"))):
        lines = [(number, words_of(line.replace("\t", " "))) for number, line in group if is_text]
        lines = [line for line in lines if line[1][0] != "-DOCSTART-"]
        while lines and lines[0][1][0] == "#" and len(lines[0][1]) != len(lines[-1][1]):  # A comment above.
            del lines[0]
        if not lines:
            continue
        if max(len(columns) for _, columns in lines) > _MOST_COLUMNS:
            raise InputError(
                f"{file.path}:{lines[0][0]}: has no header with text_a, and is not in CoNLL's columns either"
            )
        width = max(2, *(len(columns) for _, columns in lines))
        if labelled and (short := [number for number, columns in lines if len(columns) < width]):
            tally.bad_row(
                f"{file.path}:{short[0]}: expected a word and its tag in {width} columns, or a header text_a and label"
            )
            continue
        cells = {"text_a": ListCell.of([columns[0] for _, columns in lines])}
        cells |= {"label": ListCell.of([columns[-1] for _, columns in lines])} if labelled else {}
        yield TableRow(f"{file.path}:{lines[0][0]}", cells)


def is_strict_bio(tags: Sequence[str]) -> bool:
    return all(tag == "O" or tag[0] in "BI" for tag in tags) and repair_bio(tags) == list(tags)


def repair_bio(tags: Sequence[str]) -> list[str]:
    """An I that continues no entity of its type begins one."""
    return [
        f"B{tag[1:]}" if tag[0] == "I" and (before == "O" or before[1:] != tag[1:]) else tag
        for before, tag in pairwise(["O", *tags])
    ]


def as_iobes(tag: str) -> str:
    """BMES and BILOU under the letters that seqeval knows."""
    return {"M": "I", "L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:] if tag[1:2] in ("", "-", "_") else "O"
