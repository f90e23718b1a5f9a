"""Tokenizers on a SentencePiece model."""

import base64
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import Token, Tokenizer, TokenizerSpec

_WORD_START = "▁"


class SentencePieceTokenizer(Tokenizer):
    """This tokenizer cuts text with a SentencePiece model, and gives the same ids as the original."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        self._model = model = _load(spec, source)
        pieces = _pieces(model)
        spec = dataclasses.replace(spec, special_tokens={"unk": pieces[model.unk_id()]} | spec.special_tokens)
        super().__init__(spec, self._renumber(pieces), source)
        self._own_ids = [self.ids[piece] if piece in self.ids else self.special("unk") for piece in pieces]
        # The original takes the comma off a piece such as "12,". The word-start mark that this adds is kept,
        # for equal ids.
        self._replacements = {
            number: [*model.encode(piece[:-1].replace(_WORD_START, "")), model.piece_to_id(",")]
            for number, piece in enumerate(pieces)
            if piece.endswith(",") and piece[-2:-1].isdigit()
        }

    def _renumber(self, pieces: list[str]) -> list[str]:
        return pieces

    def _encode(self, text: str) -> list[int]:
        ids = self._model.encode(text)
        if not self._replacements.keys().isdisjoint(ids):
            ids = [part for number in ids for part in self._replacements.get(number, (number,))]
        return list(map(self._own_ids.__getitem__, ids))

    def _encode_with_spans(self, text: str) -> list[Token]:
        encoded = self._model.encode(text, out_type="offset_mapping")
        pieces = zip(encoded["ids"], encoded["offsets"], strict=True)
        parts = ((part, span) for number, span in pieces for part in self._replacements.get(number, (number,)))
        return [Token(self._own_ids[part], *span) for part, span in parts]

    def decode(self, ids: Iterable[int]) -> str:
        pieces: list[str] = []
        for token in map(self.tokens.__getitem__, ids):
            pieces += list(token) if token in self._unwritten else [token]
        return self._model.decode_pieces(pieces)

    @functools.cached_property
    def _unwritten(self) -> set[str]:
        """Return the special pieces, which the library would drop or write as "⁇" unless they come as characters."""
        model = self._model
        return {piece for at, piece in enumerate(_pieces(model)) if model.is_control(at) or model.is_unknown(at)}


class XlmRobertaTokenizer(SentencePieceTokenizer):
    """This tokenizer numbers the pieces as XLM-RoBERTa does, with four special tokens first and the mask last."""

    def _renumber(self, pieces: list[str]) -> list[str]:
        first, last = ["<s>", "<pad>", "</s>", "<unk>"], ["<mask>"]
        return first + [piece for piece in pieces if piece not in first and piece not in last] + last


class RenumberedTokenizer(SentencePieceTokenizer):
    """This tokenizer is Speech2Text's: the model cuts the text, and a vocabulary of its own numbers the pieces."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        self._vocabulary = vocabulary_of(spec, source)
        super().__init__(spec, source)
        self.opening, self._replacements = [], {}

    def _renumber(self, pieces: list[str]) -> list[str]:
        return self._vocabulary


def vocabulary_of(spec: TokenizerSpec, source: str) -> list[str]:
    """Return the spec's tokens by id, from its vocabulary or else from its SentencePiece model."""
    return spec.vocabulary or _pieces(_load(spec, source))


def _load(spec: TokenizerSpec, source: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    if not spec.sentencepiece:
        raise InputError(f"the {spec.kind} tokenizer needs a SentencePiece model in --spm_model_path")
    try:
        return SentencePieceProcessor(model_proto=base64.b64decode(spec.sentencepiece))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{source}: is not a SentencePiece model") from error


def _pieces(model: Any) -> list[str]:
    return model.id_to_piece(list(range(model.get_piece_size())))
