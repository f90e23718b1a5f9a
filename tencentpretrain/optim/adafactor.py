"""Adafactor (Shazeer and Stern 2018) with an external rate, no momentum and no parameter scaling.

torch.optim.Adafactor always scales the step by the parameter's size, so it cannot give the original's numbers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tencentpretrain.runtime.shards import gathered, local, own_box


class Adafactor(Optimizer):
    """Keeps a matrix's second moments as one mean per row and one per column."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    grad = gathered(parameter.grad)
                    update = grad * _inverse_deviation(grad, self.state[parameter])
                    update /= update.square().mean().sqrt().clamp(min=1)
                    own = local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
                    own.sub_(update[own_box(parameter)], alpha=group["lr"])


def _inverse_deviation(grad: Tensor, state: dict[str, Any]) -> Tensor:
    state["step"] = state.get("step", 0) + 1

    def average(name: str, latest: Tensor) -> Tensor:
        state[name] = gathered(state.get(name, latest)).lerp(latest, state["step"] ** -0.8)
        return state[name]

    squares = grad.square() + 1e-30
    if grad.dim() < 2:
        return average("squares", squares).rsqrt()
    rows, columns = average("rows", squares.mean(-1, keepdim=True)), average("columns", squares.mean(-2, keepdim=True))
    return (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
