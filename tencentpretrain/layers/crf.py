"""A linear-chain conditional random field. Shapes: B sequences, L steps, K tags; `real` [B, L] begins each row."""

import torch
from torch import Tensor, nn


class Crf(nn.Module):
    """Scores whole paths of tags, with a learned score for each step from tag to tag."""

    def __init__(self, tags_num: int) -> None:
        super().__init__()
        self.start_transitions, self.end_transitions = (nn.Parameter(torch.zeros(tags_num)) for _ in range(2))
        self.transitions = nn.Parameter(torch.zeros(tags_num, tags_num))  # From, to.

    def forward(self, scores: Tensor, real: Tensor, tags: Tensor | None = None) -> Tensor:
        """Return the negative log-likelihood [B] of `tags`, or without them the likeliest tags [B, L]."""
        scores = scores.float()
        if tags is None:
            return self._best_path(scores, real)
        return self._total(scores, real) - self._path(scores, real, tags)

    def _path(self, scores: Tensor, real: Tensor, tags: Tensor) -> Tensor:
        emitted = (scores.gather(2, tags[..., None])[..., 0] * real).sum(1)
        moved = (self.transitions[tags[:, :-1], tags[:, 1:]] * real[:, 1:]).sum(1)
        last = tags.gather(1, real.sum(1, keepdim=True) - 1)[:, 0]
        return self.start_transitions[tags[:, 0]] + emitted + moved + self.end_transitions[last]

    def _total(self, scores: Tensor, real: Tensor) -> Tensor:
        first, *rest = scores.unbind(1)
        so_far = self.start_transitions + first
        for step, is_real in zip(rest, real.T[1:, :, None], strict=True):
            so_far = torch.where(is_real, (so_far[:, :, None] + self.transitions).logsumexp(1) + step, so_far)
        return (so_far + self.end_transitions).logsumexp(1)

    def _best_path(self, scores: Tensor, real: Tensor) -> Tensor:
        so_far, came_from = self.start_transitions + scores[:, 0], []
        staying = torch.arange(scores.shape[2], device=scores.device)
        for step, is_real in zip(scores.unbind(1)[1:], real.T[1:, :, None], strict=True):
            best, origins = (so_far[:, :, None] + self.transitions).max(1)
            so_far = torch.where(is_real, best + step, so_far)
            came_from.append(torch.where(is_real, origins, staying))
        path = [(so_far + self.end_transitions).argmax(1, keepdim=True)]
        for origins in reversed(came_from):
            path.append(origins.gather(1, path[-1]))
        return torch.cat(path[::-1], dim=1)
