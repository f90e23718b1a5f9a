"""BERT's tokenizer.

The `tokenizers` library's normaliser differs from the original's on private-use characters, the final sigma and
some ideographs, so only its WordPiece matching is used. Text repeats itself, so the rest is done once per distinct
chunk and cached, which is also faster than the library's whole pipeline.
"""

import re
import string
import unicodedata
from collections.abc import Iterable
from itertools import groupby

from tencentpretrain.tokenizers.base import Token, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.cache import ChunkCache

IDEOGRAPHS = "\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
CHUNK = re.compile(f"[{IDEOGRAPHS}]|[^{IDEOGRAPHS} \t\n\r]+")
"""A chunk is an ideograph, or a run of anything else up to plain white space. No token crosses a chunk's edge."""

LONGEST_WORD = 200
_CACHED_CHUNKS = 1 << 17
_SPACE_BETWEEN_IDEOGRAPHS = re.compile(f"(?<=[{IDEOGRAPHS}]) (?=[{IDEOGRAPHS}])")


def split_chunk(chunk: str, lower_case: bool) -> list[str]:
    """Return the cleaned words and punctuation marks of one CHUNK."""
    if chunk.isascii() and chunk.isalnum():
        return [chunk.lower() if lower_case else chunk]
    chunk = "".join(char for char in chunk if char != "\ufffd" and unicodedata.category(char) not in ("Cc", "Cf"))
    words: list[str] = []
    for word in chunk.split():
        if lower_case:
            decomposed = unicodedata.normalize("NFD", word.lower())
            word = "".join(char for char in decomposed if unicodedata.category(char) != "Mn")
        for is_mark, run in groupby(word, is_punctuation):
            characters = list(run)
            words += characters if is_mark else ["".join(characters)]
    return words


def has_ideographs(text: str) -> bool:
    """Say whether the text has a Chinese character."""
    return bool(re.search(f"[{IDEOGRAPHS}]", text))


def is_punctuation(char: str) -> bool:
    """Say whether the character is a word by itself. ASCII's symbols are."""
    return char in string.punctuation or unicodedata.category(char).startswith("P")


class WordPieceTokenizer(Tokenizer):
    """This tokenizer cleans a text as BERT's does, and cuts each word into the longest known pieces."""

    uses_lower_case = True

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        from tokenizers.models import WordPiece

        super().__init__(spec, spec.vocabulary or [], source)
        unknown = self.tokens[self.special("unk")]
        self._pieces = WordPiece(self.ids, unk_token=unknown, max_input_chars_per_word=LONGEST_WORD)
        self._cache = ChunkCache(self._encode_chunk, _CACHED_CHUNKS)

    def _encode(self, text: str) -> list[int]:
        return self._cache.ids_of(CHUNK.findall(text))

    def _encode_chunk(self, chunk: str) -> tuple[int, ...]:
        words = split_chunk(chunk, self.spec.lower_case)
        return tuple(piece.id for word in words for piece in self._pieces.tokenize(word))

    def _encode_with_spans(self, text: str) -> list[Token]:
        tokens, lower_case = [], self.spec.lower_case
        for chunk in CHUNK.finditer(text):
            words = split_chunk(chunk[0], lower_case)
            # Cleaning may drop a character or make several of one. This is where each cleaned one came from.
            characters = enumerate(chunk[0], chunk.start())
            origins = [at for at, char in characters for _ in "".join(split_chunk(char, lower_case))]
            origins += [chunk.end() - 1] * len(chunk[0])
            done = 0
            for word in words:
                pieces = self._pieces.tokenize(word)
                for number, piece in enumerate(pieces):
                    spelling = piece.value.removeprefix("##") if number else piece.value
                    length = len(word) if len(pieces) == 1 else len(spelling)  # A lone piece may be UNK.
                    tokens.append(Token(piece.id, origins[done], origins[done + length - 1] + 1))
                    done += length
        return tokens

    def decode(self, ids: Iterable[int]) -> str:
        text = " ".join(self.tokens[number] for number in ids).replace(" ##", "")
        return _SPACE_BETWEEN_IDEOGRAPHS.sub("", text)
