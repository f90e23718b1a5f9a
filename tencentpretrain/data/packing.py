"""Batches that fill a budget of tokens, for examples that are held in memory."""

from collections.abc import Sequence

import numpy as np

from tencentpretrain.data.example import Example

_OPEN_BATCHES = 16  # Enough to fill nearly all the room, and few enough to keep batches random.


def pack(examples: Sequence[Example], budget: int, seed: int) -> list[list[Example]]:
    """Shuffle the examples, and put each into the first batch with room. One above the budget is a batch by itself."""
    batches: list[list[Example]] = []
    room: dict[int, int] = {}  # Of the batches that are still open, by their numbers.
    for index in np.random.default_rng(seed).permutation(len(examples)):
        example = examples[index]
        tokens = example.tokens
        number = next((number for number, left in room.items() if tokens <= left), len(batches))
        if number == len(batches):
            batches.append([])
        batches[number].append(example)
        room[number] = room.get(number, budget) - tokens
        if len(room) > _OPEN_BATCHES:
            del room[min(room, key=room.__getitem__)]
    return batches


def as_one(examples: Sequence[Example]) -> Example:
    """Join examples of the one stream `src` into one, which gives the batch that they would have given."""
    starts = np.cumsum([0, *(example.tokens for example in examples[:-1])])
    labels = {}
    for name, first in examples[0].labels.items():
        own = [example.labels[name] for example in examples]
        positions = np.concatenate([start + one.positions for start, one in zip(starts, own, strict=True)])
        labels[name] = first._replace(positions=positions, values=np.concatenate([one.values for one in own]))
    return Example({"src": [text for example in examples for text in example.texts("src")]}, labels)
