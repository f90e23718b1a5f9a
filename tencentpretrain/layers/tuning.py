"""How a model runs, as opposed to what it computes: the engine's choices, and the way in to torch.compile."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TRACING = {
    "optimize_ddp": False,  # It cuts a graph up to overlap communication, which compiling by block does already.
    "recompile_limit": 256,  # All kinds of block share one function, and so one limit.
}
_CACHING = {"autograd_cache_allow_custom_autograd_functions": True}  # Ours hold no state that the key would miss.


@dataclass(frozen=True)
class Tuning:
    """None of these changes a result by more than its rounding. The last four are those of --fast_paths."""

    recomputes: bool = False
    compiles: bool = False
    shared_prefixes: bool = False
    bf16_residuals: bool = False
    cudnn_attention: bool = False
    fp32_accumulation: bool = False


class Tunable(nn.Module):
    """The engine hands its choices to every module of this kind."""

    tuning = Tuning()

    @property
    def runs_compiled(self) -> bool:
        """Tell whether this pass is compiled. Validation is not: it is too short to repay graphs of its own."""
        return self.tuning.compiles and self.training


@functools.cache
def compiled(function: Callable[Arguments, Result], draws_eagerly: bool = False) -> Callable[Arguments, Result]:
    """Return `function` as one graph, in which only the sizes marked by `let_vary` are variables.

    Left to itself, torch compiles for the first sizes and then again for any. Both graphs would then fit the first
    batch, and activation checkpointing fails if its two passes pick different ones.
    With `draws_eagerly`, its random numbers are those that it would draw uncompiled.
    """
    graph = torch.compile(function, fullgraph=True, dynamic=False, options={"fallback_random": draws_eagerly})

    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with torch._dynamo.config.patch(_TRACING), torch._functorch.config.patch(_CACHING):
            return graph(*arguments, **options)

    return run


def let_vary(tensor: Tensor | None, *axes: int) -> None:
    """Tell the compiler that these sizes of its input change from batch to batch."""
    if tensor is not None:
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


def product_dtype(x: Tensor) -> torch.dtype:
    """Return the type in which `x` enters a matrix product."""
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype
