"""Tokenizers that look whole characters or whole words up."""

from collections.abc import Iterable

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import Token, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.sentence_piece import vocabulary_of


class CharTokenizer(Tokenizer):
    """This tokenizer looks up each character of a text."""

    separator = ""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        super().__init__(spec, vocabulary_of(spec, source), source)
        self._unknown = self.special("unk")

    @classmethod
    def split(cls, text: str) -> list[str]:
        """Cut a text into the strings that are looked up."""
        return text.strip().split(cls.separator) if cls.separator else list(text.strip())

    def _encode(self, text: str) -> list[int]:
        find, unknown = self.ids.get, self._unknown
        return [find(token, unknown) for token in self.split(text)]

    def _encode_with_spans(self, text: str) -> list[Token]:
        if self.separator:
            return super()._encode_with_spans(text)
        return [Token(self.ids.get(char, self._unknown), at, at + 1) for at, char in enumerate(text)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.separator.join(self.tokens[number] for number in ids)


class SpaceTokenizer(CharTokenizer):
    """This tokenizer looks up each word between spaces."""

    separator = " "

    def _spell(self, special: str) -> list[int]:
        return [self._unknown]  # A word has no pieces.


class NoTextTokenizer(Tokenizer):
    """This tokenizer belongs to a model that reads only images, and refuses any text."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        super().__init__(spec, [], source)

    def _encode(self, text: str) -> list[int]:
        raise InputError(f"{self.source}: reads images, and has no vocabulary for text")

    def decode(self, ids: Iterable[int]) -> str:
        return ""
