"""Train a SentencePiece model that keeps white space, and spells in bytes the characters that it lacks."""

import io
import logging
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import BERT_SPECIALS

logger = logging.getLogger(__name__)

_MOST_LINES = 2_000_000  # The library holds its input in memory.
# It ignores long lines, so they are cut. It puts a space before each, so one is taken off.
_LINE = re.compile(r" ?([^\r\n]{1,1000}(?!\S)|\S{1,1000})")
_BYTES_NUM = 256
_BOUNDARY = "\0"  # No piece is learned across it.
_COMMA_AFTER_A_DIGIT = re.compile(r"(?<=[^\W_a-zA-Z]),")  # \d would miss the likes of "²".
_LOSSLESS = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "byte_fallback": True,
}


def sample_lines(texts: Iterable[str]) -> list[str]:
    """Return the lines of the texts or, if they are too many, a uniform sample that is the same every time."""
    sample: list[str] = []
    chance = random.Random(0)
    for seen, line in enumerate(chain.from_iterable(map(_LINE.findall, texts)), 1):
        if seen <= _MOST_LINES:
            sample.append(line)
        elif (place := chance.randrange(seen)) < _MOST_LINES:
            sample[place] = line
    return sample


def train_sentencepiece(lines: list[str], vocab_size: int, sentinels: list[str], threads: int) -> bytes:
    """Return the file of a unigram model of at most `vocab_size` pieces."""
    import sentencepiece

    options: dict[str, Any] = {"control_symbols": [BERT_SPECIALS["mask"], *sentinels]}
    roles = {"pad": "pad", "unk": "unk", "bos": "cls", "eos": "sep"}
    for number, (name, role) in enumerate(roles.items()):
        options |= {f"{name}_id": number, f"{name}_piece": BERT_SPECIALS[role]}
    least_size = len(roles) + len(options["control_symbols"]) + _BYTES_NUM + 1  # The space is a piece too.
    if vocab_size >= least_size:
        options |= _LOSSLESS
        sentences = _with_boundaries(lines, characters_num=vocab_size - least_size)
    else:
        logger.warning(
            "--vocab_size %d leaves no room for the 256 bytes, so this model normalizes text and white space, and "
            "loses unknown characters; %d or more keeps text as it is",
            *(vocab_size, least_size),
        )
        sentences = iter(lines)
    model = io.BytesIO()
    try:
        sentencepiece.set_random_generator_seed(0)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            num_threads=threads,
            minloglevel=2,
            **options,
        )
    except RuntimeError as error:
        raise InputError(f"SentencePiece cannot train: {str(error).rpartition('] ')[2]}") from error
    return model.getvalue()


def _with_boundaries(lines: list[str], characters_num: int) -> Iterator[str]:
    """Keep out of the pieces all but the commonest characters, and any comma that follows a digit.

    The library stops if the characters do not fit. And the tokenizer, like the original's, puts a space before a
    piece such as "12,".
    """
    counts = Counter(chain.from_iterable(lines))
    del counts[" "], counts[_BOUNDARY]
    left_to_bytes = {ord(char): _BOUNDARY for char, _ in counts.most_common()[characters_num:]}
    return (_COMMA_AFTER_A_DIGIT.sub(f"{_BOUNDARY},", line.translate(left_to_bytes)) for line in lines)
