"""Settings of `train`, which works out the others from a corpus and a budget."""

import re
from typing import NamedTuple

from tencentpretrain.config.options import REQUIRED, Config, option
from tencentpretrain.errors import InputError, shown

MAX_DEPTH = 64
LEAST_SECONDS = 20
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_TOKENS = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([a-zA-Z]+) ?", re.ASCII)
_OWN_DATASET = "train makes its dataset from --corpus_path; pretrain takes ready ones"


class Budget(NamedTuple):
    """Holds either wall time or tokens."""

    seconds: float | None = None
    tokens: float | None = None


class BudgetConfig(Config):
    """Budget and model"""

    budget: str = option(REQUIRED, "wall time, such as 90s, 30m or 2h; or tokens, such as 500M or 2B")
    kind: str = option("gpt", "a causal model or a masked one", choices=("gpt", "bert"))
    depth: int | None = option(
        None,
        "layers, from which all other sizes follow (default: the best for the budget)",
        minimum=1,
        maximum=MAX_DEPTH,
    )
    vocab_size: int | None = option(None, "tokens of the BPE (default: by the depth)", minimum=261, maximum=1_000_000)
    config_path: str | None = option(None, "JSON config, or a bundled one, in place of the model that --depth gives")
    dry_run: bool = option(False, "prepare the data, time a few steps and print the plan, but keep nothing")
    dataset_path: tuple[str, ...] = option((), refused=_OWN_DATASET)
    dataset_weights: tuple[float, ...] | None = option(None, refused=_OWN_DATASET)
    titles_data_path: str | None = option(None, refused=_OWN_DATASET)
    device_memory: float | None = option(None, refused="train asks its devices; pretrain --dry_run suggests layouts")
    resume_from_checkpoint: str | None = option(None, refused="pretrain branches from another run's state")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_budget(self.budget)


def parse_budget(text: str) -> Budget:
    """Read `90s`, `1h30m` or `500M`. A small m is minutes, and a capital one is a million tokens."""
    amounts = _AMOUNT.findall(text)
    if amounts and not _AMOUNT.sub("", text):
        if all(unit in _SECONDS for _, unit in amounts):
            return Budget(seconds=sum(float(number) * _SECONDS[unit] for number, unit in amounts))
        (number, unit), *others = amounts
        if unit in _TOKENS and not others:
            return Budget(tokens=float(number) * _TOKENS[unit])
    raise InputError(f"budget must be a time (90s, 30m, 2h, 1d) or tokens (800K, 500M, 2B), not {shown(text)}")
