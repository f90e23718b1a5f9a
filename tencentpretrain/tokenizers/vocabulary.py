"""Vocabulary files: one token per line, and the line number is the id."""

import logging
from pathlib import Path

from tencentpretrain.config.data import EncodingConfig
from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)


def check_exists(path: str) -> str:
    """Return `path`, or say where to get a vocabulary if there is no such file."""
    if not Path(path).exists():
        raise InputError(
            f"{path}: no such file. No vocabulary ships with this project: name your own copy, or hf:NAME "
            "(such as hf:google-bert/bert-base-chinese), or train one with scripts/build_vocab.py"
        )
    return path


def read_vocabulary(path: str, reading: EncodingConfig | None = None) -> list[str]:
    """Return the tokens of a vocabulary file by id, numbered as the original numbers them."""
    lines = read_lines(path, reading)
    if not lines:
        raise InputError(f"{path}: the vocabulary is empty")
    if lines[0].startswith('{"') or (lines[0] == "{" and lines[-1] == "}"):
        raise InputError(f"{path}: is JSON, but a vocabulary has one token per line, in the order of their ids")
    if blank := [number for number, line in enumerate(lines, 1) if line != " " and not line.strip(" \t")]:
        logger.warning(
            "%s:%d: is blank, yet takes an id and so moves every later token (%d blank lines in all); "
            "remove it, unless a model was trained with it",
            *(path, blank[0], len(blank)),
        )
    tokens = [line.split(maxsplit=1)[0] if line.strip() else line for line in lines]
    last_line = {token: number for number, token in enumerate(tokens)}
    size = len(last_line)
    if size < len(tokens):
        # The original gives a repeated token its last id, yet counts it once, so its last ids lie past the table and
        # crash it. Moving those into the unused rows keeps every id and the table size that its checkpoints have.
        unused = [number for number, token in enumerate(tokens) if last_line[token] != number]
        logger.warning("%s:%d: %r appears again later; its last line counts", path, unused[0] + 1, tokens[unused[0]])
        overflow = [token for token in last_line if last_line[token] >= size]
        for number, token in zip(unused, overflow, strict=False):
            tokens[number] = token
    return tokens[:size]


def read_lines(path: str, reading: EncodingConfig | None = None) -> list[str]:
    """Return the lines of a vocabulary or merges file, without the empty ones at its end."""
    lines = [line for _, line in (reading or EncodingConfig()).open(check_exists(path)).lines()]
    while lines and not lines[-1]:
        lines.pop()
    return lines
