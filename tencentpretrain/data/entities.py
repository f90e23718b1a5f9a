"""From a raw text to its words, and from their tags to entities."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from tencentpretrain.data.cutting import Span
from tencentpretrain.data.tags import as_iobes
from tencentpretrain.tokenizers.word_piece import CHUNK, is_punctuation, split_chunk


def word_spans(text: str) -> Iterator[Span]:
    """Cut a text as BERT does: at spaces, and around each punctuation mark and Chinese character."""
    for chunk in CHUNK.finditer(text):
        start = chunk.start()
        for stands_alone, run in groupby(chunk[0], lambda char: char.isspace() or is_punctuation(char)):
            for word in run if stands_alone else ["".join(run)]:
                if split_chunk(word, lower_case=False):  # It is not only spaces and invisible marks.
                    yield start, start + len(word)
                start += len(word)


def entities_of(
    text: str, spans: Sequence[Span], tags: Sequence[str], chances: Sequence[float]
) -> list[dict[str, Any]]:
    """Join the words into entities. One's score is the mean probability of its words' tags."""
    entities = []
    for label, words in _runs(tags):
        start, end = spans[words[0]][0], spans[words[-1]][1]
        score = fmean(chances[at] for at in words)
        entities.append({"start": start, "end": end, "label": label, "score": score, "text": text[start:end]})
    return entities


def _runs(tags: Sequence[str]) -> list[tuple[str, list[int]]]:
    runs: list[tuple[str, list[int]]] = []
    open_label = None
    for at, tag in enumerate(tags):
        if tag == "O":
            open_label = None
            continue
        part, label = as_iobes(tag)[0], tag[2:] or "entity"
        if part not in "BIES":  # A bare type, such as PER.
            part, label = "I", tag
        if part in "BS" or label != open_label:
            runs.append((label, []))
        runs[-1][1].append(at)
        open_label = None if part in "ES" else label
    return runs
