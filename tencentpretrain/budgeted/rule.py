"""The one dial: every size and rate as a function of the depth. docs/train.md says which numbers are fitted."""

import math
from dataclasses import dataclass

from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.config.budget import MAX_DEPTH

PROCESSORS = {"gpt": "lm", "bert": "mlm"}
LEAST_UPDATES = 20
LEAST_TOKENS = 20_000
MOST_EPOCHS = {"gpt": 16, "bert": 48}  # A masked model sees other labels in each.

_TOKENS_PER_WEIGHT = 1.2  # Of a model of a million weights.
_TOKENS_EXPONENT = 1.36
_TABLE_RATES = {"gpt": 0.02, "bert": 0.004}  # AdamW's, beside Muon, at a width of 64.
_BYTES_PER_TOKEN = 3.5
_LEAST_BYTES_PER_WORD = 100  # Of the corpus, for each entry of the vocabulary.


@dataclass(frozen=True)
class Size:
    """The model of one depth."""

    depth: int

    @property
    def width(self) -> int:
        """Each layer adds a head."""
        return 32 * (self.depth + 1) if self._is_small else 64 * (self.depth - 3)

    @property
    def row_length(self) -> int:
        """Tokens in a row."""
        return min(2048, max(64, _power_of_two(self.width**1.25 / 3.2)))

    @property
    def full_vocabulary(self) -> int:
        """The size of the BPE, where there is plenty of text."""
        return min(65_536, _power_of_two(self._smooth_vocabulary))

    def vocabulary(self, corpus_bytes: float) -> int:
        """Return a size of BPE whose tokens all occur often enough in the corpus."""
        return max(512, min(self.full_vocabulary, _power_of_two(corpus_bytes / _LEAST_BYTES_PER_WORD)))

    @property
    def weights(self) -> int:
        """Count those of the layers and the word table. The table counts at a smooth size, to keep the ladder even."""
        return (self.depth * (4 * self.width + 3 * self._inner_width) + self._smooth_vocabulary) * self.width

    @property
    def best_tokens(self) -> float:
        """The length of the run for which this size is the best use of the time."""
        return 1e6 * _TOKENS_PER_WEIGHT * (self.weights / 1e6) ** _TOKENS_EXPONENT

    @property
    def flags(self) -> Flags:
        """The sizes, as `pretrain` takes them."""
        sizes = {"layers_num": self.depth, "emb_size": self.width, "hidden_size": self.width}
        heads = self.width // (32 if self._is_small else 64)
        return sizes | {"feedforward_size": self._inner_width, "heads_num": heads}

    @property
    def _inner_width(self) -> int:
        return self.width * (2 if self._is_small else 3)

    @property
    def _smooth_vocabulary(self) -> int:
        return round(1100 * self.width**0.5)

    @property
    def _is_small(self) -> bool:
        return self.depth < 8


SIZES = [Size(depth) for depth in range(1, MAX_DEPTH + 1)]


def size_for_tokens(tokens: float) -> Size:
    """Return the size whose best length is nearest to this one."""
    return min(SIZES, key=lambda size: abs(math.log(size.best_tokens / tokens)))


def size_for_work(work: float) -> Size:
    """Return the best size for this product of weights and tokens."""
    return min(SIZES, key=lambda size: abs(math.log(size.best_tokens * size.weights / work)))


def largest_size(kind: str, corpus_tokens: float) -> Size:
    """Return the size past which a model would only learn this corpus by heart."""
    return size_for_tokens(min(SIZES[-1].best_tokens, corpus_tokens * MOST_EPOCHS[kind] / 4))


def tokens_in(corpus_bytes: float) -> float:
    """Guess the tokens of a corpus that has no tokenizer yet."""
    return corpus_bytes / _BYTES_PER_TOKEN


def update_tokens(tokens: float) -> float:
    """Return the tokens in one update of a run this long."""
    return min(tokens / LEAST_UPDATES, 1900 * (tokens / 1e6) ** 0.5)


def muon_recipe(kind: str, width: int, tokens: float, epochs: float) -> Flags:
    """Return Muon's settings for a model trained from scratch."""
    matrix_rate = 0.03 * (width / 64) ** -0.4
    table_rate = _TABLE_RATES[kind] * (width / 64) ** -0.75
    updates = tokens / update_tokens(tokens)
    is_long = updates > 3000
    repeats = max(1.0, epochs * MOST_EPOCHS["gpt"] / MOST_EPOCHS[kind])
    return {
        "optimizer": "muon",
        "learning_rate": _rounded(table_rate),
        "muon_lr_mult": _rounded(matrix_rate / table_rate),
        "muon_momentum": 0.95 if is_long else 0.8,
        "adam_beta1": 0.8 if is_long or kind == "bert" else 0.6,
        "weight_decay": _rounded(min(0.6, 0.05 * repeats**1.35)),
    }


def adamw_recipe(width: int, is_pretrained: bool) -> Flags:
    """Return the settings where Muon cannot serve: under DeepSpeed, and for weights that another optimizer made."""
    rate = (0.15 if is_pretrained else 0.6) / width
    optimizer = {"optimizer": "adamw", "adam_bias_correction": True, "adam_beta1": 0.9, "adam_beta2": 0.95}
    schedule = {"scheduler": "wsd", "warmup": 0.05, "lr_decay": 0.6, "max_grad_norm": 1.0}
    return optimizer | schedule | {"learning_rate": _rounded(rate)}


def _power_of_two(number: float) -> int:
    return 2 ** round(math.log2(number))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
