"""The tokenizer of a Hugging Face model whose word table has no rows for its last tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import Framed, Token, TokenizerSpec
from tencentpretrain.tokenizers.huggingface import HuggingFaceTokenizer


class TrimmedTokenizer(HuggingFaceTokenizer):
    """This tokenizer has only the first `rows` tokens, and refuses whatever needs a later one. Its spec stays whole."""

    def __init__(self, spec: TokenizerSpec, source: str, rows: int) -> None:
        super().__init__(spec, source)
        self._whole = HuggingFaceTokenizer(spec, source)
        self.tokens = self.tokens[:rows]
        self.ids = {token: number for token, number in self.ids.items() if number < rows}

    def __reduce__(self) -> tuple[type["TrimmedTokenizer"], Any]:
        return type(self), (self.spec, self.source, len(self))

    def check_ids(self, ids: Iterable[int]) -> None:
        """Refuse a token that the word table has no row for."""
        missing = range(len(self), len(self._whole))
        for number in ids:
            if number in missing:
                raise InputError(
                    f"{self.source}: the token {self._whole.tokens[number]!r} has the id {number}, but the word table "
                    f"has only {len(self)} rows; scripts/dynamic_vocab_adapter.py adds the others"
                )

    def encode(self, text: str | bytes) -> list[int]:
        ids = self._whole.encode(text)
        self.check_ids(ids)
        return ids

    def encode_with_spans(self, text: str) -> list[Token]:
        tokens = self._whole.encode_with_spans(text)
        self.check_ids(token.id for token in tokens)
        return tokens

    def encode_prompt_with_spans(self, text: str) -> list[Token]:
        tokens = self._whole.encode_prompt_with_spans(text)
        self.check_ids(token.id for token in tokens)
        return tokens

    def frame(self, texts: Sequence[list[int]], limit: int) -> Framed:
        framed = self._whole.frame(texts, limit)
        self.check_ids(framed.ids)
        return framed

    def _special_ids(self) -> set[int]:
        return {number for number in super()._special_ids() if number < len(self)}

    def special(self, role: str) -> int:
        number = self._whole.special(role)
        self.check_ids([number])
        return number
