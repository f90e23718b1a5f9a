"""Muon (Jordan et al. 2024): a hidden matrix moves along its momentum made orthogonal. Other weights get AdamW.

torch.optim.Muon works in bf16, which most CPUs emulate slowly, and takes one matrix at a time.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.layers.tuning import compiled, let_vary
from tencentpretrain.optim.adamw import AdamW
from tencentpretrain.runtime.shards import local, map_whole, mesh_of

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(AdamW):
    """Takes orthogonal steps in the groups marked `hidden_matrices`, and AdamW's in the others."""

    compiles = trains_in_bf16 = False  # Set by the engine.

    def step_group(self, group: dict[str, Any]) -> None:
        if not group.get("hidden_matrices"):
            super().step_group(group)
            return
        by_shape = defaultdict(list)
        for parameter in (one for one in group["params"] if one.grad is not None):
            if not self.state[parameter]:
                self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
            by_shape[parameter.shape, mesh_of(parameter)].append(parameter)
        for ((rows, columns), mesh), parameters in by_shape.items():
            grads, momenta = [one.grad for one in parameters], [self.state[one]["momentum"] for one in parameters]
            own_grads, own_momenta = list(map(local, grads)), list(map(local, momenta))
            torch._foreach_lerp_(own_momenta, own_grads, 1 - group["momentum"])
            weights, rate = list(map(local, parameters)), group["lr"] * max(1, rows / columns) ** 0.5
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            if mesh is None:
                ahead = torch.stack(torch._foreach_lerp(grads, momenta, group["momentum"]))  # Nesterov's.
                torch._foreach_add_(weights, self._directions(ahead).unbind(), alpha=-rate)
                continue
            # Here the gradients make room for that, since whoever splits a model is short of memory.
            torch._foreach_lerp_(own_grads, own_momenta, group["momentum"])
            directions = map_whole(lambda matrix: self._directions(matrix[None])[0], grads)
            for weight, direction in zip(weights, directions, strict=True):
                weight.add_(direction, alpha=-rate)

    def _directions(self, matrices: Tensor) -> Tensor:
        return orthogonalize(matrices, self._dtype_for(matrices), self.compiles).to(matrices.dtype).contiguous()

    def _dtype_for(self, matrices: Tensor) -> torch.dtype:
        """The iteration needs little precision, so it takes bf16 wherever that is known to be fast."""
        is_fast = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_fast or self.trains_in_bf16 else matrices.dtype


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32, compiles: bool = False) -> Tensor:
    """Take each singular value of [n, rows, columns] near 1, by a Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT.contiguous() if is_tall else matrices
    if compiles:
        let_vary(wide, 0, 1, 2)  # One graph serves every shape.
    wide = (compiled(_iterate) if compiles else _iterate)(wide, dtype)
    return wide.mT if is_tall else wide


def _iterate(x: Tensor, dtype: torch.dtype) -> Tensor:
    a, b, c = _POLYNOMIAL
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
