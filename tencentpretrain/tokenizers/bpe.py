"""GPT-2's byte-level BPE, on the `tokenizers` library."""

import functools
from collections.abc import Iterable

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import Token, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.byte_level import GPT2_PATTERN, ByteLevelEncoder


class BpeTokenizer(Tokenizer):
    """This tokenizer merges the bytes of a text by a list of merges, as GPT-2's does."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        import tokenizers

        if not spec.vocabulary or spec.merges is None:
            raise InputError("the bpe tokenizer needs --vocab_path and --merges_path")
        super().__init__(spec, spec.vocabulary, source)
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        merges = [(left, right) for left, right in map(str.split, spec.merges)]
        # The library wants every symbol in its vocabulary. Those that the file lacks are unknown to us.
        symbols = sorted({*byte_level.alphabet(), *map("".join, merges), *(part for pair in merges for part in pair)})
        self._own_ids = [self.ids[symbol] if symbol in self.ids else self.special("unk") for symbol in symbols]
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        self._backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
        self._backend.pre_tokenizer = byte_level(add_prefix_space=False)
        self._decoder = tokenizers.decoders.ByteLevel()

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode(text)

    @functools.cached_property
    def _encoder(self) -> ByteLevelEncoder:
        return ByteLevelEncoder(self._backend, GPT2_PATTERN, self._own_ids)

    def _encode_with_spans(self, text: str) -> list[Token]:
        encoded = self._backend.encode(text)
        return [Token(self._own_ids[number], *span) for number, span in zip(encoded.ids, encoded.offsets, strict=True)]

    def decode(self, ids: Iterable[int]) -> str:
        return self._decoder.decode([self.tokens[number] for number in ids])
