"""Rows for tokens that were added to a trained model's vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tencentpretrain.checkpoint.keys import LM_OUTPUT, WORDS

NewTokens = Sequence[Sequence[int]]
"""Each token's id, and the id whose rows it copies; -1 stands for the mean of all rows."""
TABLES = (f"{WORDS}.weight", f"{LM_OUTPUT}.weight", f"{LM_OUTPUT}.bias")


def with_new_tokens(tensors: Mapping[str, Tensor], new_tokens: NewTokens) -> dict[str, Tensor]:
    """Grow the word table and the output layer. Nothing is random, so an adapter need only record `new_tokens`."""
    grown = dict(tensors)
    for name in TABLES:
        if name in tensors and new_tokens:
            table = tensors[name].float()
            mean, rows = table.mean(0), max(len(table), 1 + max(number for number, _ in new_tokens))
            grown[name] = torch.cat([table, mean.expand(rows - len(table), *mean.shape)])
            for number, origin in new_tokens:
                grown[name][number] = mean if origin < 0 else table[origin]
    return grown
