"""From a chunk of logits [N, V or more] to its summed loss and its hits, leaving the loss's gradient in its place.

It is written twice: as a formula that the compiler makes one kernel of, and as the fewest eager passes over the logits.
Columns past the vocabulary only align the rows. They come as -inf, and what is left in them does not count.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_TARGET = -1
"""The target of a row that only pads the chunk."""


class Scoring(NamedTuple):
    """Defines the loss: its label smoothing, the target that is free, and the cap on logits."""

    vocab_size: int
    smoothing: float
    free_id: int | None
    cap: float | None

    @property
    def on_each(self) -> float:
        """Return the probability that smoothing gives to every token."""
        return self.smoothing / (self.vocab_size - 1) if self.smoothing else 0.0

    @property
    def on_target(self) -> float:
        """Return the probability that the target gets on top of `on_each`."""
        return 1 - self.smoothing - self.on_each

    def costs(self, targets: Tensor) -> Tensor:
        """Tell for each target whether it adds to the loss."""
        is_real = targets != NO_TARGET
        return is_real if self.free_id is None else is_real & (targets != self.free_id)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Squash the logits to within `cap`, if there is one."""
    return cap * (logits / cap).tanh() if cap else logits


def score_by_formula(
    chunk: Tensor, bias: Tensor | None, targets: Tensor, tokens: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Score a chunk for the compiler, which keeps fp32 values in registers while each exponential has a single use.

    `tokens` numbers the columns in fp32: a CPU compares those faster than integers, or than numbers made on the way.
    """
    logits, targets = chunk.float() if bias is None else chunk.float() + bias, targets[:, None]
    is_token, costs = tokens < scoring.vocab_size, scoring.costs(targets)
    if scoring.cap:
        squashed = (logits / scoring.cap).tanh()
        logits = torch.where(is_token, scoring.cap * squashed, -torch.inf)
    expected_logit = scoring.on_target * logits.gather(1, targets.clamp(min=0))
    if scoring.smoothing:
        expected_logit += scoring.on_each * torch.where(is_token, logits, 0).sum(1, keepdim=True)
    best_logit = logits.amax(1, keepdim=True)
    best = torch.where(logits == best_logit, tokens, torch.inf).amin(1, keepdim=True)  # The first, as with argmax.
    log_partition = best_logit + _exp(logits - best_logit).sum(1, keepdim=True).log()
    gradient = _exp(logits - log_partition) - torch.where(tokens == targets.float(), scoring.on_target, 0.0)
    if scoring.smoothing:
        gradient -= scoring.on_each
    if scoring.cap:
        gradient *= 1 - squashed.square()
    loss, hits = ((log_partition - expected_logit) * costs).sum(), (best == targets).sum()
    chunk.copy_(gradient * costs.float())
    return loss, hits


def _exp(x: Tensor) -> Tensor:
    return (x * math.log2(math.e)).exp2()  # A CPU's vector code for base 2 is the faster.


def score_in_place(
    logits: Tensor, bias: Tensor | None, targets: Tensor, is_padded: bool, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Score a chunk eagerly. The logits keep their type: softmax and sum accumulate in fp32 by themselves."""
    size, rows = scoring.vocab_size, torch.arange(len(logits), device=logits.device)
    if bias is not None:
        logits += bias
    if scoring.cap:
        slopes = 1 - logits.div_(scoring.cap).tanh_().square()
        logits *= scoring.cap
        logits[:, size:] = -torch.inf
    best = _argmax(logits)
    at_best, at_target = (rows, best), (rows, targets.clamp(min=0))  # On a CPU, scatter_ would copy all to fp32.
    best_logit, target_logit = logits[at_best].float(), logits[at_target].float()
    losses = torch.zeros_like(target_logit)
    if scoring.smoothing:
        losses = scoring.on_each * (size * target_logit - logits[:, :size].sum(1, dtype=torch.float32))
    probabilities = torch.softmax(logits, 1, out=logits)
    # The best token's probability cannot underflow, so it gives the log of the partition sum safely.
    surprisal = best_logit - probabilities[at_best].float().log() - target_logit
    # Near 1, 16 bits cannot tell what the target's probability lacks. The sum of the others can.
    probabilities[at_target] = probabilities.new_zeros(())
    lacking = probabilities.sum(1).float()
    losses += torch.where(lacking < 0.5, -(-lacking).log1p(), surprisal)
    gradient, costs = probabilities, scoring.costs(targets)
    if scoring.smoothing:
        gradient -= scoring.on_each
    gradient[at_target] = (scoring.smoothing - lacking).to(gradient.dtype)
    if is_padded or scoring.free_id is not None:
        gradient *= costs[:, None].to(gradient.dtype)
    if scoring.cap:
        gradient *= slopes
    return (losses * costs).sum(), (best == targets).sum()


def _argmax(logits: Tensor) -> Tensor:
    """On a CPU, NumPy's is vectorised, and several times faster than torch's."""
    if not logits.is_cpu:
        return logits.argmax(1)
    if logits.dtype.itemsize > 2:
        return torch.from_numpy(logits.numpy().argmax(1))
    # NumPy has no bf16. Read as integers, positive floats keep their order, and negative ones lie below, reversed.
    bits = logits.view(torch.int16).numpy()
    best = bits.argmax(1)
    is_negative = bits[np.arange(len(bits)), best] < 0
    if is_negative.any():
        best = np.where(is_negative, bits.argmin(1), best)
    return torch.from_numpy(best)
