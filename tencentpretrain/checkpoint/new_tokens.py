"""Rows for tokens that were added to a trained model's vocabulary."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tencentpretrain.checkpoint.keys import LM_OUTPUT, WORDS

NewTokens = Sequence[Sequence[int]]
"""Each token's id, and the id whose rows it copies; -1 stands for the mean of all rows."""
TABLES = (f"{WORDS}.weight", f"{LM_OUTPUT}.weight", f"{LM_OUTPUT}.bias")
_MOST_NEW_TOKENS = 16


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


def new_tokens_of(tables: Mapping[str, Tensor], base: Mapping[str, Tensor]) -> list[list[int]] | None:
    """Return the `new_tokens` that make these tables from the base's, or None if none do."""
    name = next(iter(tables))
    grown, table, new_tokens = tables[name].float(), base[name].float(), list[list[int]]()
    if grown.shape[1:] != table.shape[1:] or len(grown) < len(table):
        return None
    changed = (grown[: len(table)] != table).view(len(table), -1).any(1).nonzero()[:, 0].tolist()
    for number in [*changed, *range(len(table), len(grown))][:_MOST_NEW_TOKENS]:
        copied = (table == grown[number]).view(len(table), -1).all(1).nonzero()[:, 0].tolist()
        new_tokens.append([number, min(copied, default=-1)])
    rebuilt = with_new_tokens(base, new_tokens)
    for name, table in tables.items():
        if table.shape != rebuilt[name].shape or not table.float().allclose(rebuilt[name].float(), atol=1e-6):
            return None
    return new_tokens
