"""BM25 over posting lists in an index file. The lists are sorted on disk, so memory does not grow with them."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tencentpretrain.data.columns import Column, ColumnsWriter, ColumnWriter
from tencentpretrain.retrieval.terms import Terms

COLUMNS = ("lengths", "terms", "term_ends", "term_rows", "term_counts")
_K1, _B = 1.5, 0.75
_POSTINGS_PER_RUN = 1 << 19
_MOST_COUNTED = 255  # BM25 hardly tells that many occurrences from more.


class Matches(NamedTuple):
    """What a query has in common with every passage."""

    scores: np.ndarray
    has_all_terms: np.ndarray


def rarity(passages_with_term: int, passages_num: int) -> float:
    """Return a term's inverse document frequency, as Lucene has it."""
    return math.log(1 + (passages_num - passages_with_term + 0.5) / (passages_with_term + 0.5))


def saturation(counts: np.ndarray, relative_lengths: np.ndarray) -> np.ndarray:
    """Return the share of a term's weight that passages of these lengths earn with these counts of it."""
    return counts / (counts + _K1 * (1 - _B + _B * relative_lengths))


def write_postings(writer: ColumnsWriter, texts: Iterable[str], terms: Terms) -> dict[str, ColumnWriter]:
    """Return the columns that say, for each term in the order of its key, which passages have it and how often."""
    lengths, runs, run_ends = writer.new_column(), [writer.new_column(dtype=one) for one in ("<i8", "<u4", "|u1")], [0]
    keys, rows, counts = array("q"), array("I"), array("I")

    def end_run() -> None:
        order = np.argsort(keys, kind="stable")
        for run, values in zip(runs, (keys, rows, np.minimum(counts, _MOST_COUNTED)), strict=True):
            run.write(np.asarray(values)[order])
        run_ends.append(len(runs[0]))
        del keys[:], rows[:], counts[:]

    for row, text in enumerate(texts):
        own = Counter(terms.keys(text))
        lengths.extend([own.total()])
        keys.extend(own)
        rows.extend([row] * len(own))
        counts.extend(own.values())
        if len(keys) >= _POSTINGS_PER_RUN:
            end_run()
    end_run()
    return dict(zip(COLUMNS, (lengths, *_merged(writer, runs, run_ends)), strict=True))


def _merged(writer: ColumnsWriter, runs: list[ColumnWriter], run_ends: list[int]) -> list[ColumnWriter]:
    """Keys are hashes, so equal ranges of them hold about as many postings as a run."""
    terms, ends = writer.new_column(dtype="<i8"), writer.new_column([0])
    rows, counts = writer.new_column(dtype="<u4"), writer.new_column(dtype="|u1")
    if run_ends[-1]:
        stored = [np.frombuffer(run.spooled(), one) for run, one in zip(runs, ("<i8", "<u4", "|u1"), strict=True)]
        ranges = len(run_ends) - 1
        firsts = np.array([2**64 * number // ranges - 2**63 for number in range(ranges)])
        cuts = [np.append(start + stored[0][start:end].searchsorted(firsts), end) for start, end in pairwise(run_ends)]
        for number in range(ranges):
            keys, *values = (np.concatenate([one[own[number] : own[number + 1]] for own in cuts]) for one in stored)
            order = np.argsort(keys, kind="stable")
            distinct, sizes = np.unique(keys, return_counts=True)
            terms.write(distinct)
            ends.extend((len(rows) + sizes.cumsum()).tolist())
            rows.write(values[0][order])
            counts.write(values[1][order])
    return [terms, ends, rows, counts]


class Bm25:
    """Scores all passages, and reads only the lists of the query's terms."""

    def __init__(self, columns: Mapping[str, Column], terms: Terms) -> None:
        self.terms, self._columns = terms, columns
        self._keys, lengths = (columns[name].view(0, len(columns[name])) for name in ("terms", "lengths"))
        self._relative_lengths = (lengths / max(lengths.mean(), 1e-9)).astype(np.float32)

    def __call__(self, query: str) -> Matches:
        passages_num, asked = len(self._relative_lengths), Counter(self.terms.keys(query))
        scores, found = np.zeros(passages_num, np.float32), np.zeros(passages_num, np.int32)
        for key, times in asked.items():
            place = int(self._keys.searchsorted(key))
            if place < len(self._keys) and self._keys[place] == key:
                start, end = self._columns["term_ends"].read(place, place + 2).tolist()
                rows = self._columns["term_rows"].read(start, end)
                shares = saturation(self._columns["term_counts"].view(start, end), self._relative_lengths[rows])
                scores[rows] += times * rarity(len(rows), passages_num) * shares
                found[rows] += 1
        return Matches(scores, found == max(1, len(asked)))
