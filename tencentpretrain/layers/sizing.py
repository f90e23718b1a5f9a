"""A few fixed sizes for ragged batches.

In 16 bits a CPU builds a kernel for each new shape of a product, which takes as long as the product itself. The
compiler makes a graph of its own for a size of 0 or 1. So for those two, rows of zeros round each size up. They are
dropped before anything reads them, and no gradient reaches them, so the loss stays exact.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.batch import Layout

_LEAST_STEP = 16


@dataclass(frozen=True)
class Sizing:
    """Says what the code that a batch is about to meet asks of its shapes."""

    is_compiled: bool = False
    builds_kernels: bool = False
    may_be_flat: bool = False
    """Whether FlashAttention can take the stream as it is."""
    prefers_cudnn: bool = False
    """Whether full rows go to cuDNN's attention. It makes a plan for each new shape, so other batches never do."""

    def size_for(self, count: int) -> int:
        """Return the number of rows that stands for `count`."""
        return fixed_size(count) if self.is_compiled or self.builds_kernels else count

    def rows_for(self, layout: Layout) -> int:
        """Return the number of rows that a stream travels in. FlashAttention would leave further rows undefined."""
        return layout.tokens if layout.is_full or self.may_be_flat else self.size_for(layout.tokens)

    def width_for(self, longest: int) -> int:
        """Return the width of a rectangle of attention that holds `longest` tokens in a line."""
        return fixed_size(longest) if self.builds_kernels else longest


def builds_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether each new shape of a product costs a new kernel."""
    return device.type == "cpu" and dtype.itemsize == 2


def fixed_size(count: int) -> int:
    """Round up to one of 16 sizes per doubling, which adds 3% on average, and at least to a multiple of 16."""
    step = max(_LEAST_STEP, (1 << count.bit_length()) // 32)
    return max(1, ceil_div(count, step)) * step


def pad_rows(x: Tensor, rows: int, fill: int = 0) -> Tensor:
    """Lengthen [n, ...] to [rows, ...] with rows of `fill`."""
    if len(x) == rows:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)), value=fill)
