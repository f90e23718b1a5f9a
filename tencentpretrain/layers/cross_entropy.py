"""Cross-entropy as a LossTerm, plain or fused with the output layer.

The logits of a language model, [N, V], are by far the largest tensor of a step. The fused form never holds them
whole: it takes a chunk of rows from product to gradient while the chunk is still in the cache.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.batch import LossTerm
from tencentpretrain.layers.logit_chunk import NO_TARGET, Scoring, score_by_formula, score_in_place
from tencentpretrain.layers.sizing import Sizing, builds_kernels, pad_rows
from tencentpretrain.layers.soft_labels import SoftLabels
from tencentpretrain.layers.split_vocabulary import VocabularyShare
from tencentpretrain.layers.tuning import Tuning, compiled, let_vary, product_dtype
from tencentpretrain.runtime.shards import local, mesh_of

_CHUNK_LOGITS = {"cpu": 1 << 23}
_ACCELERATOR_CHUNK_LOGITS = 1 << 27
_ALIGNMENT = 64  # The fast 16-bit products need rows of whole cache lines.
_CHUNK_ROWS_STEP = 128  # With fewer rows, the products wait for the weights to arrive from memory.
_ADDED_AT_ONCE = 1 << 18
_UNTUNED = Tuning()


def cross_entropy(logits: Tensor, targets: Tensor) -> LossTerm:
    """Sum the loss of logits [N, classes] in fp32, and count the hits."""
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
    tuning: Tuning = _UNTUNED,
    soft: SoftLabels | None = None,
    gradient_scales: Tensor | None = None,
) -> LossTerm:
    """Return the loss of `hidden @ weight.T + bias`. Targets equal to `free_id` cost nothing, yet are counted.

    With `soft` it is a student's loss. `gradient_scales` [N] weigh the rows in the gradient, and not in the loss.
    """
    dtype, count = product_dtype(weight), len(targets)
    rows = Sizing(tuning.compiles, builds_kernels(hidden.device, dtype)).size_for(count)
    hidden, targets = pad_rows(hidden.to(dtype), rows), pad_rows(targets, rows, NO_TARGET)
    scoring, share = Scoring(len(weight), smoothing, free_id, cap), None
    if mesh_of(weight) is not None:
        share = VocabularyShare.of(weight)
        hidden, weight, bias = share.enter(hidden), local(weight), local(bias)
    scales = None if gradient_scales is None else pad_rows(gradient_scales, rows)
    job = _Job(count, scoring, share, soft, scales, tuning, torch.is_grad_enabled())
    with torch.autocast(hidden.device.type, enabled=False):
        total, correct = _Fused.apply(hidden, weight, bias, targets, job)
    return LossTerm(total, count, correct)


@dataclass(frozen=True)
class _Job:
    """What the fused loss needs besides the tensors that autograd sees."""

    count: int  # Of the real rows.
    scoring: Scoring
    share: VocabularyShare | None
    soft: SoftLabels | None
    gradient_scales: Tensor | None
    tuning: Tuning
    with_grads: bool


class _Fused(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known in the forward pass up to one factor."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, job: _Job
    ) -> tuple[Tensor, Tensor]:
        scoring, share, tuning, with_grads = job.scoring, job.share, job.tuning, job.with_grads
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and needed and with_grads else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        size = len(weight)
        weight, bias = _for_products(weight, hidden.dtype), None if bias is None else _for_products(bias, hidden.dtype)
        total, correct = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        # Ranks may differ in their share of the vocabulary, but must not in their chunks.
        chunk_rows = _chunk_rows(len(weight) if share is None else scoring.vocab_size, hidden.device)
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            rows = hidden[chunk]
            logits = rows @ weight.T
            logits[:, size:] = -torch.inf
            if job.soft is not None:
                loss, hits = job.soft.score(logits, bias, targets[chunk], scoring, chunk)
            elif share is not None:
                loss, hits = share.score(logits, bias, targets[chunk], scoring)
            else:
                loss, hits = _score(logits, bias, targets[chunk], start + len(rows) > job.count, scoring, tuning)
            if job.gradient_scales is not None:
                logits *= job.gradient_scales[chunk, None]
            total += loss
            correct += hits
            if grad_hidden is not None:  # The logits now hold their gradient.
                grad_hidden[chunk] = logits @ weight
            if grad_weight is not None:
                _add_product(grad_weight, logits.T, rows, tuning)
            if grad_bias is not None:
                grad_bias += logits.sum(0)[:size]
            del logits  # The next chunk takes their memory, which is in the cache.
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.mark_non_differentiable(correct)
        return total, correct

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # In place, since the weight's gradient is large. Autograd then refuses a second backward pass.
        scale = torch.mul if torch.compiler.is_compiling() else Tensor.mul_
        grads = [None if grad is None else scale(grad, grad_total) for grad in ctx.saved_tensors]
        return *grads, None, None


def _for_products(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the output layer's weight or bias. In 16 bits it is cast straight into an aligned number of rows."""
    spare_rows = -len(weight) % _ALIGNMENT
    if dtype.itemsize > 2 or not spare_rows:
        return weight.to(dtype)
    aligned = weight.new_empty((len(weight) + spare_rows, *weight.shape[1:]), dtype=dtype)
    aligned[: len(weight)] = weight
    aligned[len(weight) :] = 0
    return aligned


def _chunk_rows(vocab_size: int, device: torch.device) -> int:
    most = _CHUNK_LOGITS.get(device.type, _ACCELERATOR_CHUNK_LOGITS) // vocab_size
    return max(1, most // _CHUNK_ROWS_STEP) * _CHUNK_ROWS_STEP


def _score(
    logits: Tensor, bias: Tensor | None, targets: Tensor, is_padded: bool, scoring: Scoring, tuning: Tuning
) -> tuple[Tensor, Tensor]:
    if not (tuning.compiles or torch.compiler.is_compiling()):
        return score_in_place(logits, bias, targets, is_padded, scoring)
    tokens = torch.arange(logits.shape[1], dtype=torch.float32, device=logits.device)
    if torch.compiler.is_compiling():  # As part of a caller's graph.
        return score_by_formula(logits, bias, targets, tokens, scoring)
    targets = targets.clone()  # The compiler would also look at the whole of which this is a slice.
    let_vary(logits, 0)
    let_vary(targets, 0)
    return compiled(score_by_formula)(logits, bias, targets, tokens, scoring)


def _add_product(total: Tensor, left: Tensor, right: Tensor, tuning: Tuning) -> None:
    """Add to the fp32 `total` as many rows of `left @ right` as it has."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif tuning.fp32_accumulation:
        torch.addmm(total, left[: len(total)], right, out_dtype=torch.float32, out=total)
    else:
        product = (left @ right)[: len(total)]
        # A CPU makes an fp32 copy of what it adds. That of a few rows stays in the cache.
        rows = _ADDED_AT_ONCE // total.shape[1] if total.is_cpu else len(total)
        for part, addend in zip(total.split(rows), product.split(rows), strict=True):
            part += addend
