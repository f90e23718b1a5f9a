"""What all tokenizers share: a vocabulary and special tokens."""

import dataclasses
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import six

from tencentpretrain.errors import InputError

ROLES = ("pad", "unk", "cls", "sep", "mask", "sentinel")
BERT_SPECIALS = dict(zip(ROLES, ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<extra_id_0>"), strict=True))
_ROBERTA_SPECIALS = dict(zip(ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<extra_id_0>"), strict=True))
_LLAMA_SPECIALS = _ROBERTA_SPECIALS | {"pad": "<0x00>"}
PROBE = "The Café's 2 naïve owners sold 1,024 books (中文)."
"""Tokenizers that differ are likely to show it on this text."""


@dataclass(frozen=True)
class TokenizerSpec:
    """A spec holds everything that decides the ids, in plain JSON types."""

    kind: str
    vocabulary: list[str] | None = None  # By id.
    merges: list[str] | None = None
    sentencepiece: str | None = None  # The model file, in base64.
    huggingface: str | None = None  # The content of a tokenizer.json.
    lower_case: bool = True
    special_tokens: dict[str, str] = field(default_factory=dict)  # By role; a role left out is looked up.
    # What a Hugging Face model says besides.
    decoder_start: list[int] = field(default_factory=list, compare=False)
    stop_ids: list[int] = field(default_factory=list, compare=False)
    huggingface_config: dict[str, Any] = field(default_factory=dict, compare=False)


class Framed(NamedTuple):
    """A framed input is one text or two between their special tokens."""

    ids: list[int]
    first_segment: int  # Its length.
    was_cut: bool


class Token(NamedTuple):
    """A token is an id with the span of characters that it came from."""

    id: int
    start: int
    stop: int


class Tokenizer(ABC):
    """A tokenizer turns text into ids and back. `encode` neither adds special tokens nor recognises them in text."""

    uses_lower_case = False

    def __init__(self, spec: TokenizerSpec, tokens: Sequence[str], source: str) -> None:
        self.tokens = tokens
        self.ids = {token: number for number, token in enumerate(tokens)}
        self.source = source
        families = (BERT_SPECIALS, _ROBERTA_SPECIALS, _LLAMA_SPECIALS)
        family = max(families, key=lambda family: sum(token in self.ids for token in family.values()))
        lower_case = spec.lower_case and self.uses_lower_case
        self.spec = dataclasses.replace(spec, special_tokens=family | spec.special_tokens, lower_case=lower_case)

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[TokenizerSpec, str]]:
        return type(self), (self.spec, self.source)  # For worker processes that are spawned.

    def encode(self, text: str | bytes) -> list[int]:
        """Return the ids of a text. Bytes are read as UTF-8."""
        return self._encode(six.ensure_text(text))

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text that the ids spell, special tokens included."""

    def encode_with_spans(self, text: str) -> list[Token]:
        """Return each id with the characters that it came from: its whole word, unless a subclass knows better."""
        return [Token(number, *word.span()) for word in re.finditer(r"\S+", text) for number in self.encode(word[0])]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, the one place where a Hugging Face model's special tokens may be spelled out."""
        return self.encode(text)

    @functools.cached_property
    def opening(self) -> list[int]:
        """Return what precedes a text: CLS, or nothing for a model such as GPT-2 or T5."""
        return [self.special("cls")]

    @functools.cached_property
    def decoder_opening(self) -> list[int]:
        """Return what precedes a text that a decoder learns to write."""
        return list(dict.fromkeys([*self.spec.decoder_start[:1], *self.opening])) or [self.special("cls")]

    def frame(self, texts: Sequence[list[int]], limit: int) -> Framed:
        """Frame the texts as the original does: CLS A SEP B SEP, cut from the right to `limit` ids."""
        ids = [*self.opening, *(number for text in texts for number in (*text[:limit], self.special("sep")))]
        return Framed(ids[:limit], len(texts[0]) + 2, len(ids) > limit)

    def readable(self, ids: Iterable[int]) -> str:
        """Return the text without the tokens that only frame it."""
        framing = {*map(self.find_special, ("pad", "cls", "sep")), *self.spec.stop_ids}
        return self.decode(number for number in ids if number not in framing)

    def find_word(self, word: str) -> int | None:
        """Return the one token that `word` is after a space, else the token that is spelled so, else None."""
        ids = self.encode(f" {word}")
        return ids[0] if len(ids) == 1 and ids[0] != self.find_special("unk") else self.ids.get(word)

    def find_special(self, role: str) -> int | None:
        """Return the id of the special token with this role, or None if the vocabulary lacks it."""
        return self.ids.get(self.spec.special_tokens[role])

    def special(self, role: str) -> int:
        """Return the id of a special token that the job cannot do without."""
        number = self.find_special(role)
        if number is None:
            raise InputError(
                f"{self.source}: the vocabulary lacks the {role} token {self.spec.special_tokens[role]}; "
                f"add it, or name another as {role}_token in --special_tokens_map"
            )
        return number

    @property
    def sentinels(self) -> range:
        """Return T5's sentinels in order of use. The original counts up from the first, and Google counts down."""
        first = self.special("sentinel")
        return range(first, -1, -1) if self.ids.get("<extra_id_1>") == first - 1 else range(first, len(self))

    @property
    def pad_id(self) -> int:
        """Return the id of PAD, or 0 if the vocabulary has none."""
        return self.find_special("pad") or 0

    def to_dict(self) -> dict[str, Any]:
        """Return the spec in the form that datasets and checkpoints store."""
        return dict(vars(self.spec))
