"""What all tokenizers share: a vocabulary and special tokens."""

import dataclasses
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tencentpretrain.errors import InputError

ROLES = ("pad", "unk", "cls", "sep", "mask", "sentinel")
BERT_SPECIALS = dict(zip(ROLES, ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<extra_id_0>"), strict=True))
_ROBERTA_SPECIALS = dict(zip(ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<extra_id_0>"), strict=True))
_LLAMA_SPECIALS = _ROBERTA_SPECIALS | {"pad": "<0x00>"}
PROBE = "The Café's 2 naïve owners sold 1,024 books (中文)."
"""Tokenizers that differ are likely to show it on this text."""
_ANCHOR = "\ue000"  # A private-use character, which no token joins with the text after it.
_SPACE_MARKS = ("▁", "Ġ")
_ONE_CHARACTER = re.compile(r".|<0x[0-9A-F]{2}>", re.DOTALL)


def first_share(first: int, second: int, room: int) -> int:
    """Return how many tokens the first text of a pair keeps, when the longer one is cut until both fit in `room`."""
    room = max(0, room)
    half = room - room // 2 if first > second else room // 2
    return min(first, max(half, room - second))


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
        ids = self._encode(text.decode() if isinstance(text, bytes) else text)
        if self._reserved.isdisjoint(ids):
            return ids
        return [part for number in ids for part in self._as_text(number)]

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text that the ids spell, special tokens included."""

    def encode_with_spans(self, text: str) -> list[Token]:
        """Return each id with the characters that it came from."""
        tokens = self._encode_with_spans(text)
        return [Token(part, start, stop) for number, start, stop in tokens for part in self._as_text(number)]

    def _encode_with_spans(self, text: str) -> list[Token]:
        """Give each id the span of its whole word. A subclass may know better."""
        return [Token(number, *word.span()) for word in re.finditer(r"\S+", text) for number in self._encode(word[0])]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, the one place where special tokens may be spelled out."""
        return self._encode(text)

    def encode_continuation(self, before: str, text: str) -> list[int]:
        """Encode what follows `before`, without the space that SentencePiece and its kin put before every text."""
        anchor = self.encode(_ANCHOR)
        adds_a_space = bool(anchor) and self.tokens[anchor[0]].startswith(_SPACE_MARKS)
        if not before or not adds_a_space:
            return self.encode(text)
        if before[-1].isspace() and self.encode(before) == self.encode(before.rstrip()):
            text = f" {text}"  # The tokenizer drops the space that ends `before`.
        ids = self.encode(_ANCHOR + text)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.encode(text)

    def encode_part(self, text: str) -> list[int]:
        """Encode a text that stands after other tokens, so that a space at its start counts once."""
        return self.encode_continuation(_ANCHOR, text) if text.startswith(" ") else self.encode(text)

    def _special_ids(self) -> set[int]:
        """Return the ids of the tokens that have a role, and of all sentinels."""
        spellings = self.spec.special_tokens
        numbered = re.compile(re.sub(r"\d+", r"\\d+", re.escape(spellings["sentinel"])))
        tokens = list(spellings.values())
        if spellings["sentinel"] in self.ids:
            tokens += filter(numbered.fullmatch, self.ids)
        return {self.ids[token] for token in tokens if token in self.ids}

    @functools.cached_property
    def _reserved(self) -> frozenset[int]:
        """Return the ids that no text may yield. A single character or byte has no other spelling, so it stays."""
        special = self._special_ids() - {self.find_special("unk")}
        return frozenset(number for number in special if not _ONE_CHARACTER.fullmatch(self.tokens[number]))

    @property
    def markers(self) -> frozenset[int]:
        """Return the ids of the special tokens that stand for no text."""
        return self._reserved | (self._special_ids() & {self.find_special("unk")})

    def _as_text(self, number: int) -> list[int]:
        return self._spell(self.tokens[number]) if number in self._reserved else [number]

    def _spell(self, special: str) -> list[int]:
        """Spell a special token in the longest ordinary ones."""
        ids, rest = [], special
        while rest:
            starts = (rest[:length] for length in range(min(len(rest), len(special) - 1), 1, -1))
            piece = next((one for one in starts if one in self.ids and self.ids[one] not in self._reserved), rest[0])
            byte = f"<0x{ord(piece[0]):02X}>" if piece.isascii() else None
            found = [self.ids[token] for token in (piece, byte) if token in self.ids]
            ids.append(found[0] if found else self.special("unk"))
            rest = rest[len(piece) :]
        return ids

    @functools.cached_property
    def opening(self) -> list[int]:
        """Return what precedes a text: CLS, or nothing for a model such as GPT-2 or T5."""
        return [self.special("cls")]

    @functools.cached_property
    def decoder_opening(self) -> list[int]:
        """Return what precedes a text that a decoder learns to write."""
        return list(dict.fromkeys([*self.spec.decoder_start[:1], *self.opening])) or [self.special("cls")]

    def frame(self, texts: Sequence[list[int]], limit: int) -> Framed:
        """Frame the texts as CLS A SEP B SEP, and cut from the right to `limit` ids once B has its share."""
        first, *others = texts
        if others:
            room = limit - len(self.opening) - 1  # B's SEP counts as part of B, since a cut takes it first.
            first = first[: first_share(len(first), len(others[0]) + 1, room)]
        sep = self.special("sep")
        ids = [*self.opening, *(number for text in (first, *others) for number in (*text[:limit], sep))]
        return Framed(ids[:limit], len(first) + 2, len(ids) > limit or len(first) < len(texts[0]))

    def readable(self, ids: Iterable[int]) -> str:
        """Return the text without the tokens that only frame it."""
        framing = {*map(self.find_special, ("pad", "cls", "sep")), *self.spec.stop_ids}
        return self.decode(number for number in ids if number not in framing)

    def find_word(self, word: str) -> int | None:
        """Return the one token that `word` is after a space, else the token that is spelled so, else None."""
        ids = self.encode_part(f" {word}")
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
    def cuts_from_the_left(self) -> bool:
        """Whether too long a text loses its start instead of its end."""
        return self.spec.huggingface_config.get("truncation_side") == "left"

    @property
    def pad_id(self) -> int:
        """Return the id of PAD, or 0 if the vocabulary has none."""
        return self.find_special("pad") or 0

    def to_dict(self) -> dict[str, Any]:
        """Return the spec in the form that datasets and checkpoints store."""
        return dict(vars(self.spec))
