"""Cross-entropy as a LossTerm, plain or fused with the output layer.

The logits of a language model, [N, V], are by far the largest tensor of a step. The fused form never holds them
whole: it takes a chunk of rows from product to gradient while the chunk is still in the cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.batch import LossTerm

_CHUNK_LOGITS = {"cpu": 1 << 23}
_ACCELERATOR_CHUNK_LOGITS = 1 << 27
_ALIGNMENT = 64
_LEAST_CHUNK_ROWS = 128  # Below this, the products wait for the weights to arrive from memory.


def cross_entropy(logits: Tensor, targets: Tensor) -> LossTerm:
    total = F.cross_entropy(logits.float(), targets, reduction="sum")
    return LossTerm(total, len(targets), (logits.argmax(1) == targets).sum())


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float = 0.0,
    free_id: int | None = None,
    cap: float | None = None,
) -> LossTerm:
    """The loss of `hidden @ weight.T + bias`. Targets equal to `free_id` cost nothing, yet are counted."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        total, correct = _Fused.apply(
            hidden.to(dtype), weight, bias, targets, smoothing, free_id, cap, torch.is_grad_enabled()
        )
    return LossTerm(total, len(targets), correct)


class _Fused(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known in the forward pass up to one factor."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        free_id: int | None,
        cap: float | None,
        with_grads: bool,
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight, grad_bias = ctx.grads = [
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed and with_grads else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        weight, bias, size = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype), len(weight)
        if hidden.is_cuda and hidden.dtype != torch.float32:  # The fast products need rows of whole cache lines.
            weight = F.pad(weight, (0, 0, 0, -size % _ALIGNMENT))
        total, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        chunk_rows = _chunk_rows(len(hidden), size, hidden.device)
        buffer = hidden.new_empty(chunk_rows, len(weight))
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            rows = hidden[chunk]
            grad_logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
            logits = grad_logits[:, :size].float()  # In fp32 this is the buffer itself.
            if bias is not None:
                logits += bias
            if cap:
                slopes = 1 - logits.div_(cap).tanh_().square()
                logits *= cap
            loss, hits = _loss_leaving_gradient(logits, targets[chunk, None], smoothing, free_id)
            total += loss
            correct += hits
            if cap:
                logits *= slopes
            if hidden.dtype != torch.float32:
                grad_logits[:, :size] = logits
            if grad_hidden is not None:
                grad_hidden[chunk] = grad_logits @ weight
            if grad_weight is not None and hidden.dtype == torch.float32:
                grad_weight.addmm_(grad_logits.T, rows)
            elif grad_weight is not None:
                grad_weight += (grad_logits.T @ rows)[:size]
            if grad_bias is not None:
                grad_bias += logits.sum(0)
        ctx.mark_non_differentiable(correct)
        return total, correct

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(grad_total) for grad in ctx.grads]
        del ctx.grads  # Scaled in place, so a second backward pass must fail rather than scale them twice.
        return *grads, None, None, None, None, None


def _chunk_rows(rows: int, vocab_size: int, device: torch.device) -> int:
    most = max(_LEAST_CHUNK_ROWS, _CHUNK_LOGITS.get(device.type, _ACCELERATOR_CHUNK_LOGITS) // vocab_size)
    chunks = max(1, -(-rows // most))
    return max(1, -(-rows // chunks))


def _loss_leaving_gradient(
    logits: Tensor, targets: Tensor, smoothing: float, free_id: int | None
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and the hits, and overwrite `logits` [N, V] with the loss's gradient."""
    each_other = smoothing / (logits.shape[1] - 1)
    on_target = 1 - smoothing - each_other
    best = _argmax(logits)
    best_logit = logits.gather(1, best)
    expected_logit = on_target * logits.gather(1, targets)
    if smoothing:
        expected_logit += each_other * logits.sum(1, keepdim=True)
    probabilities = torch.softmax(logits, 1, out=logits)
    # The best token's probability cannot underflow, so it gives the log of the partition sum safely.
    losses = best_logit - probabilities.gather(1, best).log() - expected_logit
    probabilities.scatter_add_(1, targets, torch.full_like(losses, -on_target))
    if smoothing:
        probabilities -= each_other
    if free_id is not None:
        losses *= targets != free_id
        probabilities *= targets != free_id
    return losses.sum(), (best == targets).sum()


def _argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":  # NumPy's is vectorised, and several times faster than torch's.
        return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    return logits.argmax(1, keepdim=True)
