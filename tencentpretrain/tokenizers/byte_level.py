"""The ids that the `tokenizers` library gives for a byte-level BPE, in a fraction of its time.

The library spends most of its time on cutting a text into words. Here Python's `re` does that, and only a word that
is new goes to the library, to be merged.
"""

import codecs
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from tencentpretrain.tokenizers.cache import ChunkCache

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Cuts text into the words that no token crosses. llama.cpp knows it as `llama-bpe`."""
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")

_CACHED_CHUNKS = 1 << 18
# In each of those patterns, a space that follows anything but white space begins a word.
_CHUNK = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_SPACE_IN_A_RUN = re.compile(r" (?<=\s )")
_RARE_CHARACTER = re.compile("[^\0-\ud7ff\ue000-\uffff]")  # Listing the letters among these would take a second.
_PRINTABLE_BYTES = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_SYMBOLS = "".join(chr(byte if byte in _PRINTABLE_BYTES else 256 + _OTHER_BYTES.index(byte)) for byte in range(256))
"""The character that stands for each byte in a vocabulary."""
_SPACE_SYMBOL = _SYMBOLS[ord(" ")]


class ByteLevelEncoder:
    """Encodes as `backend` does without special tokens, given the pattern by which that cuts words.

    `own_ids` renumbers the backend's ids.
    """

    def __init__(self, backend: Any, pattern: str, own_ids: Sequence[int]) -> None:
        self._merge, self._splitter = backend.model.tokenize, backend.pre_tokenizer
        self._normalizer, self._pattern, self._own_ids = backend.normalizer, pattern, own_ids
        self._cache = ChunkCache(self._encode_chunk, _CACHED_CHUNKS)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text that spells none of the backend's added tokens."""
        if self._normalizer is not None and not text.isascii():
            text = self._normalizer.normalize_str(text)
        if "\0" in text or _SPACE_IN_A_RUN.search(text):
            return self._cache.ids_of(_CHUNK.findall(text))
        return self._cache.ids_of(text.replace(" ", "\0 ").split("\0"))  # The same chunks, in half the time.

    def _encode_chunk(self, chunk: str) -> tuple[int, ...]:
        if chunk.isascii() and chunk.removeprefix(" ").isalpha():
            tokens = self._merge(chunk.replace(" ", _SPACE_SYMBOL))
        elif not chunk.isascii() and _RARE_CHARACTER.search(chunk):
            tokens = [token for word, _ in self._splitter.pre_tokenize_str(chunk) for token in self._merge(word)]
        else:
            words = _compile(self._pattern, chunk.isascii()).findall(chunk)
            if len(words) != 1:
                return tuple(self._cache.ids_of(words))  # A word by itself is a chunk of one word.
            symbols, _ = codecs.charmap_decode(chunk.encode(), "strict", _SYMBOLS)
            tokens = self._merge(symbols)
        own_ids = self._own_ids
        return tuple([own_ids[token.id] for token in tokens])


def find_pattern(backend: Any) -> str | None:
    """Return the pattern by which a ByteLevelEncoder can stand in for this tokenizer, or None if it cannot."""
    from tokenizers import models, normalizers

    if not isinstance(backend.model, models.BPE) or backend.model.dropout or backend.pre_tokenizer is None:
        return None
    if backend.normalizer is not None and not isinstance(backend.normalizer, normalizers.NFC):
        return None
    splitter = json.loads(backend.pre_tokenizer.__getstate__())
    steps = splitter.get("pretokenizers", [splitter])
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return None
    if steps[-1]["use_regex"]:
        return GPT2_PATTERN if len(steps) == 1 else None
    for pattern in (GPT2_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN):
        if steps[:-1] == [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]:
            return pattern
    return None


@functools.cache
def _compile(pattern: str, is_for_ascii: bool) -> re.Pattern[str]:
    """Write the pattern for `re`, which has no \\p and another idea of \\s."""
    characters = "".join(map(chr, range(0x80) if is_for_ascii else (*range(0xD800), *range(0xE000, 0x10000))))
    members = {name: _members(name, characters) for name in (r"\p{L}", r"\p{N}", r"\s")}
    names = "|".join(map(re.escape, members))

    def spell_out(part: re.Match[str]) -> str:
        spelled = re.sub(names, lambda name: members[name[0]], part[0])
        return spelled if part[0].startswith("[") else f"[{spelled}]"

    return re.compile(re.sub(rf"\[.*?\]|{names}", spell_out, pattern.replace(r"\S", r"[^\s]")))


def _members(name: str, characters: str) -> str:
    """Ask the library for the ranges of a character class, so that its version of Unicode counts and not Python's."""
    import tokenizers

    keep_matches = tokenizers.pre_tokenizers.Split(tokenizers.Regex(f"{name}+"), "removed", invert=True)
    return "".join(
        f"\\u{ord(run[0]):04x}-\\u{ord(run[-1]):04x}" for run, _ in keep_matches.pre_tokenize_str(characters)
    )
