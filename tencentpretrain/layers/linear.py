"""A linear layer with a path for generation, where a few rows meet a large matrix.

On a CPU that product waits for the weights to arrive from memory. MKL may read them on one thread only, and is slower
with them as the second operand. So they come first, cut into a slice per thread.
"""

import torch
from torch import Tensor, nn

_FEW_ROWS = 32


class Linear(nn.Linear):
    """Computes what nn.Linear does, but faster for a few rows in inference mode on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not _is_generating_on_a_cpu(x):
            return super().forward(x)
        weight, slices = self.weight, min(torch.get_num_threads(), self.out_features)
        even = len(weight) - len(weight) % slices
        product = torch.bmm(weight[:even].unflatten(0, (slices, -1)), x.T.expand(slices, -1, -1)).flatten(0, 1)
        if even < len(weight):
            product = torch.cat([product, weight[even:] @ x.T])
        product = product.T.contiguous()
        return product if self.bias is None else product.add_(self.bias)


def _is_generating_on_a_cpu(x: Tensor) -> bool:
    if torch.compiler.is_compiling():  # The question below would break its graph.
        return False
    return torch.is_inference_mode_enabled() and x.is_cpu and x.dim() == 2 and len(x) <= _FEW_ROWS
