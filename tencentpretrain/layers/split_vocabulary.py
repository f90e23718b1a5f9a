"""Score logits of which each rank has some columns. Four numbers per row cross the ranks, and no logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tencentpretrain.layers.logit_chunk import Scoring
from tencentpretrain.runtime.shards import mesh_of, own_box


class VocabularyShare(NamedTuple):
    """The tokens whose rows of the output layer this rank holds."""

    start: int
    size: int
    mesh: Any

    @classmethod
    def of(cls, weight: Tensor) -> "VocabularyShare":
        """Describe an output layer's weight that is a DTensor."""
        rows = own_box(weight)[0]
        return cls(rows.start, rows.stop - rows.start, mesh_of(weight))

    def enter(self, hidden: Tensor) -> Tensor:
        """Return the states as they are, but have their gradient added up over the ranks."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        return DTensor.from_local(hidden, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def score(self, chunk: Tensor, bias: Tensor | None, targets: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Do as the scorers of `logit_chunk` do, together with the other ranks."""
        logits = chunk[:, : self.size].float()
        if bias is not None:
            logits += bias[: self.size]
        if scoring.cap:
            slopes = 1 - logits.div_(scoring.cap).tanh_().square()
            logits *= scoring.cap
        columns = targets - self.start
        own_weight = scoring.on_target * ((columns >= 0) & (columns < self.size))
        at_target = torch.arange(len(logits), device=logits.device), columns.clamp(0, self.size - 1)
        expected_logit = own_weight * logits[at_target]
        if scoring.smoothing:
            expected_logit += scoring.on_each * logits.sum(1)
        best_logit, best = logits.max(1)
        gradient = logits.sub_(best_logit[:, None]).exp_()
        own = torch.stack([best_logit + gradient.sum(1).log(), expected_logit, best_logit, (best == columns).float()])
        log_partitions, expected_logits, best_logits, are_hits = self._of_all_ranks(own).unbind(1)
        log_partition, costs = log_partitions.logsumexp(0), scoring.costs(targets)
        gradient *= ((best_logit - log_partition).exp() * costs)[:, None]
        if scoring.smoothing:
            gradient -= scoring.on_each * costs[:, None]
        gradient[at_target] -= own_weight * costs
        if scoring.cap:
            gradient *= slopes
        chunk[:, : self.size], chunk[:, self.size :] = gradient, 0
        hits = are_hits.gather(0, best_logits.argmax(0, keepdim=True)).sum().long()
        return ((log_partition - expected_logits.sum(0)) * costs).sum(), hits

    def _of_all_ranks(self, own: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(own[None], self.mesh, [Shard(0)]).full_tensor()
