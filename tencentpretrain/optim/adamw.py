"""AdamW on torch's fused kernel.

The original's differs from torch's in two ways: there is no bias correction, and the decay follows the step. A group
with `corrected` is torch's. Its `step` comes from the engine, so the moments are all the state.
"""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from tencentpretrain.runtime.shards import local

MOMENTS = ("exp_avg", "exp_avg_sq")
_ETERNITY = 1e9  # The kernel's bias correction is exactly 1 after so many steps.


class AdamW(Optimizer):
    """Takes the original's AdamW step, or torch's in a group with `corrected`."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0, "corrected": False, "step": 1}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self.step_group(group)

    def step_group(self, group: dict[str, Any]) -> None:
        """Update those parameters of one group that have a gradient."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in MOMENTS}
        # (p - lr * u) * kept = p * kept - (lr * kept) * u, and the right side is what the kernel computes.
        kept = 1 if group["corrected"] else 1 - group["lr"] * group["weight_decay"]
        steps_done = float(group["step"] - 1) if group["corrected"] else _ETERNITY
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            [local(self.state[parameter]["exp_avg"]) for parameter in parameters],
            [local(self.state[parameter]["exp_avg_sq"]) for parameter in parameters],
            [],
            list(torch.full((len(parameters),), steps_done, device=parameters[0].device)),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            lr=group["lr"] * kept,
            weight_decay=group["weight_decay"] / kept if kept else 0.0,
        )
