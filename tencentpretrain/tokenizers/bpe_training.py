"""Train a byte-level BPE, which spells any string, and write it as a tokenizer.json."""

import logging
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import BERT_SPECIALS
from tencentpretrain.tokenizers.byte_level import LLAMA3_PATTERN

logger = logging.getLogger(__name__)

_SPECIALS = [BERT_SPECIALS[role] for role in ("pad", "unk", "cls", "sep", "mask")]
# A chunk ends where a space follows anything but white space, which also ends a word. Chunks are cheaper to find.
_CHUNK = re.compile(r"\s{0,1000}\S{1,1000}(?:[^\S ]\s{0,1000}\S{0,1000}){0,20}|\s{1,1000}")
_LONGEST_WORD = 96  # In bytes. Each merge scans the words that have it, so unspaced text is learned in pieces.
_MOST_BYTES = 16_000_000  # Of distinct chunks. The library needs some 100 times as much.
_BYTES_PER_CHUNK = 8  # What a chunk costs besides its text, on the same scale.


def train_bpe(texts: Iterable[str], vocab_size: int, sentinels_num: int = 0, min_count: int = 1) -> str:
    """Return the tokenizer.json of a BPE of at most `vocab_size` tokens. The same texts give the same file."""
    stream = iter(texts)
    blocks = iter(lambda: list(islice(stream, 256)), [])
    return train_bpe_on_counts(map(count_chunks, blocks), vocab_size, sentinels_num, min_count)


def count_chunks(texts: Iterable[str]) -> Counter[str]:
    """Count one block of a corpus for `train_bpe_on_counts`."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(_CHUNK.findall(text))
    return counts


def train_bpe_on_counts(blocks: Iterable[Counter[str]], vocab_size: int, sentinels_num: int, min_count: int) -> str:
    """Do what `train_bpe` does, on blocks that other processes may count."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, processors

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (needed := len(_SPECIALS) + len(alphabet) + sentinels_num):
        raise InputError(f"--vocab_size {vocab_size} is too small: the bytes and special tokens need {needed} or more")
    split = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    chunks, unit = _sample(blocks)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - sentinels_num,
        min_frequency=round(min_count / unit),
        special_tokens=_SPECIALS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    built = tokenizers.Tokenizer(models.BPE(ignore_merges=True))  # llama.cpp, too, takes a known word whole.
    built.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    built.train_from_iterator(_repeated_words(chunks, unit, split), trainer)
    built.pre_tokenizer, built.decoder = split, decoders.ByteLevel()
    built.add_special_tokens([f"<extra_id_{number}>" for number in range(sentinels_num)])
    cls, sep = BERT_SPECIALS["cls"], BERT_SPECIALS["sep"]
    built.post_processor = processors.TemplateProcessing(
        single=f"{cls} $A {sep}",
        pair=f"{cls} $A {sep} $B:1 {sep}:1",
        special_tokens=[(token, built.token_to_id(token)) for token in (cls, sep)],
    )
    return built.to_str()


def _sample(blocks: Iterable[Counter[str]]) -> tuple[dict[str, int], int]:
    """Add up the counts in bounded memory, and return them with the count below which chunks are only sampled."""
    counts: dict[str, int] = {}
    size, unit, chance = 0, 1, random.Random(0)

    def add(more: dict[str, int]) -> None:
        nonlocal size
        for chunk, count in more.items():
            if chunk in counts:
                counts[chunk] += count
            elif count >= unit or chance.random() * unit < count:  # It stands for those left out, so sums stay fair.
                counts[chunk] = max(count, unit)
                size += len(chunk.encode()) + _BYTES_PER_CHUNK

    for block in blocks:
        add(block)
        while size > _MOST_BYTES:
            crowded, counts, size, unit = counts, {}, 0, 2 * unit
            add(crowded)
    if unit > 1:
        logger.info("To bound the memory, rare words are sampled, down to 1 in %d", unit)
    return counts, unit


def _repeated_words(chunks: dict[str, int], unit: int, split: Any) -> Iterator[str]:
    """Spell each word as often as it was counted, since the library takes no counts."""
    words: Counter[str] = Counter()
    while chunks:
        chunk, count = chunks.popitem()
        for word, _ in split.pre_tokenize_str(chunk):
            for start in range(0, len(word), _LONGEST_WORD):
                words[word[start : start + _LONGEST_WORD]] += count
    while words:
        word, count = words.popitem()
        repeats = round(count / unit)
        yield from (f"{word} " * min(1000, repeats - done) for done in range(0, repeats, 1000))
