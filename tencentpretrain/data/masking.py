"""BERT's masking: choose a share of the tokens, by token, span or word, and corrupt them."""

from collections.abc import Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.config import DataConfig
from tencentpretrain.data.example import Answers
from tencentpretrain.data.words import WordFinder
from tencentpretrain.tokenizers import Tokenizer

MASKING_SETTINGS = ("mask_prob", "whole_word_masking", "span_masking", "span_geo_prob", "span_max_length")


class Masker:
    """Masks sequences in the way that the config asks for."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._share = tokenizer, config.mask_prob
        self._is_maskable = ~np.isin(np.arange(len(tokenizer)), _ids(tokenizer, "cls", "sep", "pad"))
        self._replacements = np.setdiff1d(np.arange(1, len(tokenizer)), _ids(tokenizer, "cls", "sep", "pad", "mask"))
        self._words = WordFinder(tokenizer) if config.whole_word_masking else None
        self._span_odds = None
        if config.span_masking and not config.whole_word_masking:
            odds = (1 - config.span_geo_prob) ** np.arange(min(config.span_max_length, config.seq_length))
            self._span_odds = odds / odds.sum()

    def __call__(self, ids: Ints, rng: np.random.Generator) -> tuple[Ints, Answers]:
        """Return the corrupted ids, and the original ids at the chosen positions."""
        positions, fates = self.choose(ids, rng)
        random_ids = self._replacements[rng.integers(len(self._replacements), size=len(positions))]
        corrupted, originals = ids.copy(), ids[positions]
        unmasked = np.where(fates < 0.9, random_ids, originals)
        corrupted[positions] = np.where(fates < 0.8, self._tokenizer.special("mask"), unmasked)
        return corrupted, Answers(positions, originals)

    def choose(self, ids: Ints, rng: np.random.Generator) -> tuple[Ints, np.ndarray]:
        """Return sorted positions, and for each the uniform draw that decides how it is corrupted."""
        budget = max(1, round(self._share * len(ids)))
        is_maskable = self._is_maskable[ids]
        fates = rng.random(len(ids))
        if self._words is not None:
            positions = _take(self._words(ids, is_maskable), budget, rng)
        elif self._span_odds is not None:
            spans = list(_spans(is_maskable, 1 + rng.choice(len(self._span_odds), len(ids), p=self._span_odds)))
            for span in spans:
                fates[span.start : span.stop] = fates[span.start]
            positions = _take(spans, budget, rng)
        else:
            positions = np.sort(rng.permutation(np.flatnonzero(is_maskable))[:budget])
        return positions, fates[positions]


def _ids(tokenizer: Tokenizer, *roles: str) -> list[int]:
    return [number for number in map(tokenizer.find_special, roles) if number is not None]


def _spans(is_maskable: np.ndarray, lengths: Ints) -> Iterator[range]:
    """Tile the maskable tokens from the left. A span stops at a special token."""
    maskable, start = [*is_maskable.tolist(), False], 0
    for length in lengths.tolist():
        while start < len(is_maskable) and not maskable[start]:
            start += 1
        if start == len(is_maskable):
            return
        stop = min(start + length, maskable.index(False, start))
        yield range(start, stop)
        start = stop


def _take(units: list[range], budget: int, rng: np.random.Generator) -> Ints:
    """Return the positions of random units, passing over those that would exceed the budget."""
    positions: list[int] = []
    for index in rng.permutation(len(units)).tolist():
        if len(positions) + len(units[index]) <= budget:
            positions += units[index]
    return np.array(sorted(positions), dtype=np.int64)
