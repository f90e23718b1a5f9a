"""From a chunk of logits [N, V or more] to its summed loss and its hits, leaving the loss's gradient in its place.

It is written twice: as a formula that the compiler makes one kernel of, and as the fewest eager passes over the logits.
Columns past the vocabulary only align the rows, and what is left in them does not count.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_TARGET = -1
"""The target of a row that only pads the chunk."""


class Scoring(NamedTuple):
    """What the loss is."""

    vocab_size: int
    smoothing: float
    free_id: int | None
    cap: float | None

    @property
    def on_each(self) -> float:
        """The probability that smoothing gives to every token."""
        return self.smoothing / (self.vocab_size - 1) if self.smoothing else 0.0

    @property
    def on_target(self) -> float:
        """What the target gets on top of that."""
        return 1 - self.smoothing - self.on_each

    def costs(self, targets: Tensor) -> Tensor:
        """Whether each target adds to the loss."""
        is_real = targets != NO_TARGET
        return is_real if self.free_id is None else is_real & (targets != self.free_id)


def score_by_formula(chunk: Tensor, bias: Tensor | None, targets: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """For the compiler, which keeps the fp32 values in registers."""
    logits, targets = chunk.float() if bias is None else chunk.float() + bias, targets[:, None].int()
    if scoring.cap:
        squashed = (logits / scoring.cap).tanh()
        logits = scoring.cap * squashed
    tokens = torch.arange(chunk.shape[1], device=chunk.device, dtype=torch.int32)
    is_token, is_target = tokens < scoring.vocab_size, tokens == targets
    target_logit = logits.gather(1, targets.clamp(min=0).long())
    expected_logit = scoring.on_target * target_logit
    if scoring.smoothing:
        expected_logit = expected_logit + scoring.on_each * torch.where(is_token, logits, 0).sum(1, keepdim=True)
    logits = torch.where(is_token, logits, -torch.inf)
    best_logit = logits.amax(1, keepdim=True)
    # Of equal logits the first wins, as with argmax.
    best = torch.where(logits == best_logit, tokens, scoring.vocab_size).amin(1, keepdim=True)
    weights = (logits - best_logit).exp()
    partition, costs = weights.sum(1, keepdim=True), scoring.costs(targets)
    losses = (best_logit + partition.log() - expected_logit) * costs
    gradient = weights * (costs / partition) - torch.where(is_target, scoring.on_target + scoring.on_each, scoring.on_each) * costs
    chunk.copy_(gradient * (1 - squashed.square()) if scoring.cap else gradient)
    return losses.sum(), (best == targets).sum()


def score_in_place(
    logits: Tensor, bias: Tensor | None, targets: Tensor, is_padded: bool, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The logits keep their type throughout: softmax and sum accumulate in fp32 by themselves."""
    size, targets = scoring.vocab_size, targets[:, None]
    places = targets.clamp(min=0)
    if bias is not None:
        logits += bias
    if scoring.cap:
        slopes = 1 - logits.div_(scoring.cap).tanh_().square()
        logits *= scoring.cap
    logits[:, size:] = -torch.inf
    best = _argmax(logits)
    best_logit, target_logit = logits.gather(1, best).float(), logits.gather(1, places).float()
    smoothing_loss = 0 * target_logit
    if scoring.smoothing:
        smoothing_loss = scoring.on_each * (size * target_logit - logits[:, :size].sum(1, True, dtype=torch.float32))
    probabilities = torch.softmax(logits, 1, out=logits)
    # The best token's probability cannot underflow, so it gives the log of the partition sum safely.
    surprisal = best_logit - probabilities.gather(1, best).float().log() - target_logit
    # Near 1, 16 bits cannot tell what the target's probability lacks. The sum of the others can.
    lacking = probabilities.scatter_(1, places, 0).sum(1, keepdim=True).float()
    surprisal = torch.where(lacking < 0.5, -(-lacking).log1p(), surprisal)
    if scoring.smoothing:
        probabilities -= scoring.on_each
    gradient = probabilities.scatter_(1, places, (scoring.smoothing - lacking).to(logits.dtype))
    costs = scoring.costs(targets)
    if is_padded or scoring.free_id is not None:
        gradient *= costs.to(gradient.dtype)
    if scoring.cap:
        gradient *= slopes
    return ((surprisal + smoothing_loss) * costs).sum(), (best == targets).sum()


def _argmax(logits: Tensor) -> Tensor:
    """On a CPU, NumPy's is vectorised, and several times faster than torch's."""
    if not logits.is_cpu:
        return logits.argmax(1, keepdim=True)
    if logits.dtype == torch.float32:
        return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    # NumPy has no bf16. Read as integers, positive floats keep their order, and negative ones lie below, reversed.
    bits = logits.view(torch.int16).numpy()
    best = bits.argmax(1, keepdims=True)
    is_negative = np.take_along_axis(bits, best, 1) < 0
    if is_negative.any():
        best = np.where(is_negative, bits.argmin(1, keepdims=True), best)
    return torch.from_numpy(best)
