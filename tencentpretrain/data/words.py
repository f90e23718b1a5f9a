"""Find the words in a row of ids without changing the ids, for whole-word masking."""

import functools
import re
from itertools import accumulate, groupby

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.errors import import_extra
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.word_piece import IDEOGRAPHS

_CHINESE = re.compile(f" ?[{IDEOGRAPHS}]+")


class WordFinder:
    """Subwords join the word that they continue. Runs of Chinese are cut by the jieba segmenter."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a")[-1]
        self._surface = functools.cache(self._decode_after_a_word)

    def __call__(self, ids: Ints, is_maskable: np.ndarray) -> list[range]:
        tokens = zip(ids.tolist(), is_maskable, strict=True)
        surfaces = [self._surface(number) if usable else "" for number, usable in tokens]
        continues: list[bool] = []
        for is_chinese, group in groupby(surfaces, lambda surface: bool(_CHINESE.fullmatch(surface))):
            run = list(group)
            if is_chinese:
                continues += _continues_chinese_word([surface.strip() for surface in run])
            else:
                pairs = zip(["", *run], run, strict=False)
                continues += [before[-1:].isalnum() and surface[:1].isalnum() for before, surface in pairs]
        starts = [position for position, joined in enumerate(continues) if not joined]
        words = map(range, starts, [*starts[1:], len(ids)])
        return [word for word in words if is_maskable[word.start]]

    def _decode_after_a_word(self, number: int) -> str:
        """Return a token's text in context, which begins with a space if the token begins a word."""
        return self._tokenizer.decode([self._anchor, number]).removeprefix(self._tokenizer.decode([self._anchor]))


def _continues_chinese_word(surfaces: list[str]) -> list[bool]:
    jieba = import_extra("rjieba", "chinese", "whole-word masking of Chinese")
    word_starts = set(accumulate(map(len, jieba.cut("".join(surfaces))), initial=0))
    return [start not in word_starts for start in accumulate(map(len, surfaces[:-1]), initial=0)]
