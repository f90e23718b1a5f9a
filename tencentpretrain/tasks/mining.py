"""Find hard negatives: the passages that a model ranks highest for a question, short of those that may answer it."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 24
_LIKELY_POSITIVE = 0.95


def hardest_negatives(
    questions: Tensor, passages: Tensor, positives: Sequence[int], right: Sequence[Sequence[int]], count: int
) -> list[list[int]]:
    """Return up to `count` passages for each question, given its own positive and all that are right for it.

    One that scores nearly as well as the positive is more likely unlabelled than wrong (Moreira et al. 2024). That is
    measured from the mean score, since some models give all pairs high ones.
    """
    found, step = [], max(1, _SCORES_AT_ONCE // len(passages))
    for start in range(0, len(questions), step):
        scores = questions[start : start + step] @ passages.T
        own = scores.gather(1, torch.tensor(positives[start : start + step])[:, None])
        scores[scores > scores.mean(1, keepdim=True).lerp(own, _LIKELY_POSITIVE)] = -torch.inf
        for row, known in zip(scores, right[start : start + step], strict=True):
            row[list(known)] = -torch.inf
            best, places = row.topk(min(count, len(row)))
            found.append(places[best.isfinite()].tolist())
    return found
