"""Keys that tell a contrastive loss which other candidates are right too, and so no negatives.

A candidate is right for an example if it offers a key that the example wants; see targets/matches.py.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers

KEY_LABELS = ("wanted_keys", "offered_keys")


def key_of(content: bytes) -> int:
    """Return a 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def text_key(text: str) -> int:
    """Return the key of a text, which its copies share whatever their case and spacing."""
    return key_of(" ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode(errors="replace"))


def ids_key(ids: Ints) -> int:
    """Return the key of a tokenized text."""
    return key_of(ids.astype(np.int64).tobytes())


def wanted_keys(keys: Iterable[int]) -> Answers:
    """Label an example with the keys of all that is right for it."""
    values = np.fromiter(keys, np.int64)
    return Answers(np.zeros(len(values), np.int64), values)


def match_labels(wanted: Answers, offered: Sequence[Iterable[int]]) -> dict[str, Answers]:
    """Return an example's labels, given the keys of each candidate that it brings, its own first."""
    pairs = np.array([(number, key) for number, keys in enumerate(offered) for key in keys], np.int64)
    return {"wanted_keys": wanted, "offered_keys": Answers(np.zeros(len(pairs), np.int64), pairs)}
