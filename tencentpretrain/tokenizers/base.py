"""What all tokenizers share: a vocabulary and special tokens."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import six

from tencentpretrain.errors import InputError

ROLES = ("pad", "unk", "cls", "sep", "mask", "sentinel")
BERT_SPECIALS = dict(zip(ROLES, ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<extra_id_0>"), strict=True))
_ROBERTA_SPECIALS = dict(zip(ROLES, ("<pad>", "<unk>", "<s>", "</s>", "<mask>", "<extra_id_0>"), strict=True))
_LLAMA_SPECIALS = _ROBERTA_SPECIALS | {"pad": "<0x00>"}


@dataclass(frozen=True)
class TokenizerSpec:
    """Everything that decides the ids, in plain JSON types."""

    kind: str
    vocabulary: list[str] | None = None  # By id.
    merges: list[str] | None = None
    sentencepiece: str | None = None  # The model file, in base64.
    huggingface: str | None = None  # The content of a tokenizer.json.
    lower_case: bool = True
    special_tokens: dict[str, str] = field(default_factory=dict)  # By role; a role left out is looked up.


class Tokenizer(ABC):
    """Never adds special tokens, and never recognises them in text."""

    uses_lower_case = False

    def __init__(self, spec: TokenizerSpec, tokens: Sequence[str], source: str) -> None:
        self.tokens = tokens
        self.ids = {token: number for number, token in enumerate(tokens)}
        self.source = source
        families = (BERT_SPECIALS, _ROBERTA_SPECIALS, _LLAMA_SPECIALS)
        family = max(families, key=lambda family: sum(token in self.ids for token in family.values()))
        self.spec = dataclasses.replace(
            spec, special_tokens=family | spec.special_tokens, lower_case=spec.lower_case and self.uses_lower_case
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[TokenizerSpec, str]]:
        return type(self), (self.spec, self.source)  # For worker processes that are spawned.

    def encode(self, text: str | bytes) -> list[int]:
        return self._encode(six.ensure_text(text))

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def find_special(self, role: str) -> int | None:
        return self.ids.get(self.spec.special_tokens[role])

    def special(self, role: str) -> int:
        """The id of a special token that the job cannot do without."""
        number = self.find_special(role)
        if number is None:
            raise InputError(
                f"{self.source}: the vocabulary lacks the {role} token {self.spec.special_tokens[role]}; "
                f"add it, or name another as {role}_token in --special_tokens_map"
            )
        return number

    @property
    def sentinels(self) -> range:
        """T5's, in order of use. The original counts up from the first; Google's own vocabulary counts down."""
        first = self.special("sentinel")
        return range(first, -1, -1) if self.ids.get("<extra_id_1>") == first - 1 else range(first, len(self))

    @property
    def pad_id(self) -> int:
        return self.find_special("pad") or 0

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self.spec))
