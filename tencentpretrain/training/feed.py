"""Which examples make up each batch of the coming updates."""

import itertools
from collections.abc import Iterator

from tencentpretrain.data.example import in_groups
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.order import Draw, Order

Deal = list[list[Draw]]
"""The batches of one update, for all ranks in turn."""


def deal_examples(order: Order, batch_size: int, update: int, batches_num: int) -> Deal:
    """Cut an update's examples into batches, and return the first `batches_num`."""
    return list(in_groups(order.draws(update), batch_size))[:batches_num]


def deal_tokens(order: Order, loader: DataLoader, budget: int, drawn: int) -> Iterator[list[Draw]]:
    """Yield batches from `drawn` examples into the order on. Each takes examples until the next would not fit."""
    starts = itertools.count(drawn, order.global_batch)
    draws = itertools.chain.from_iterable(order.between(start, start + order.global_batch) for start in starts)
    batch: list[Draw] = []
    tokens = 0
    for draw in draws:
        length = loader.tokens_of(draw, order.seed)
        if batch and tokens + length > budget:
            yield batch
            batch, tokens = [], 0
        batch.append(draw)
        tokens += length
