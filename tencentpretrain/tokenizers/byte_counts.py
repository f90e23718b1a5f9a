"""How many bytes of text each token stands for, so that losses under different tokenizers compare."""

import functools
import logging
import re
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from tencentpretrain.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LAST_BYTE_SYMBOL = "\u0143"  # A byte-level BPE spells each byte as one character up to this.
# Lower-casing, NFKC, collapsed white space and unknown tokens each change this.
_PROBE = "Def  F(x):\n\treturn x² ﬁ café 中文 🙂 𓀀 ."


class ByteCounts(NamedTuple):
    """Holds the UTF-8 length of each token, which is 0 for a special one."""

    lengths: npt.NDArray[np.int64]
    added_space: int
    """1 if the tokenizer puts a space before every text, as SentencePiece does."""

    def total(self, ids: npt.NDArray[np.int64], preceding: npt.NDArray[np.int64]) -> int:
        """Count the bytes that `ids` stand for, given the token before each."""
        own = self.lengths[ids]
        texts_begun = np.count_nonzero(own[self.lengths[preceding] == 0])
        return int(own.sum() - self.added_space * texts_begun)


@functools.lru_cache(maxsize=1)
def byte_counts(tokenizer: Tokenizer) -> ByteCounts | None:
    """Return None for a tokenizer that changes or loses text, since its tokens do not tell how much there was."""
    ids = tokenizer.encode(_PROBE)
    if tokenizer.decode(ids).removeprefix(" ") == _PROBE:
        for length_of in (_byte_level_length, _piece_length):
            lengths = np.fromiter(map(length_of, tokenizer.tokens), np.int64)
            lengths[list(tokenizer.markers)] = 0
            surplus = int(lengths[ids].sum()) - len(_PROBE.encode())
            if surplus in (0, 1):
                return ByteCounts(lengths, surplus)
    logger.info("There is no bpb, since the tokenizer of %s does not keep all text as it is", tokenizer.source)
    return None


def _byte_level_length(token: str) -> int:
    is_added = max(token, default="") > _LAST_BYTE_SYMBOL  # Added tokens are plain text.
    return len(token.encode()) if is_added else len(token)


def _piece_length(token: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())
