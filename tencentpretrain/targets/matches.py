"""Which candidates of a contrastive batch are right for an example besides its own; data/matches.py gives the keys."""

import torch
from torch import Tensor

from tencentpretrain.batch import Batch
from tencentpretrain.runtime import distributed

_KEYS_PER_COMPARISON = 512


def other_matches(batch: Batch, term: str, answers: Tensor, candidates_num: int) -> Tensor:
    """Mark the false negatives among the candidates of all ranks, as [examples, candidates]. Every rank must ask.

    `answers` holds the place of each example's own candidate, and the labels `term` its first row.
    """
    shared = torch.zeros(len(answers), candidates_num, dtype=torch.int32, device=answers.device)
    if "wanted_keys" not in batch.labels:
        return shared.bool()
    real, firsts = slice(0 if batch.is_filler else None), batch.labels[term].rows
    wanted, offered = batch.labels["wanted_keys"], batch.labels["offered_keys"]
    askers, bringers = (torch.searchsorted(firsts, own.rows[real]) for own in (wanted, offered))
    numbers, keys = offered.values[real].unbind(1)
    everyone, _ = distributed.gather_rows(torch.stack([answers[bringers] + numbers, keys], dim=1))
    candidates, keys = everyone.unbind(1)
    # No shape depends on what matches, so the host never waits for the device.
    for start in range(0, len(askers), _KEYS_PER_COMPARISON):
        part = slice(start, start + _KEYS_PER_COMPARISON)
        is_equal = (wanted.values[part, None] == keys).int()
        by_candidate = shared.new_zeros(len(is_equal), candidates_num).index_add_(1, candidates, is_equal)
        shared.index_add_(0, askers[part], by_candidate)
    return shared.scatter_(1, answers[:, None], 0).bool()
