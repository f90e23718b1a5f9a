"""How a batch enters and leaves a stack of transformer layers: in which type, and in how many rows."""

import torch
from torch import Tensor

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention import can_attend_flat
from tencentpretrain.layers.attention_plan import select_rows
from tencentpretrain.layers.prefixes import SharedRows
from tencentpretrain.layers.sizing import Sizing, builds_kernels, pad_rows
from tencentpretrain.layers.tuning import Tunable, product_dtype


class Passage:
    """Takes one batch into and out of `stack`. Only `rows` of the stream `x` come out; None is all."""

    def __init__(self, stack: Tunable, config: ModelConfig, x: Tensor, stream: Stream, rows: Tensor | None) -> None:
        products, tuning = product_dtype(x), stack.tuning
        self.sizing = Sizing(
            is_compiled=stack.runs_compiled,
            builds_kernels=builds_kernels(x.device, products) and stream.cache is None,
            may_be_flat=can_attend_flat(config, x),
            prefers_cudnn=tuning.cudnn_attention and stack.training,
        )
        self.rows = None if rows is None else pad_rows(rows, self.sizing.size_for(len(rows)))
        self.shared = None
        if stream.repeated is not None and tuning.shared_prefixes and not self.sizing.is_compiled:
            self.shared = SharedRows.of(stream.layout, stream.repeated, self.sizing)
            self.rows = select_rows(self.shared.origins, self.rows)
        self._real_rows = len(x) if rows is None else len(rows)
        self._outer_dtype = x.dtype
        self._inner_dtype = products if tuning.bf16_residuals and products == torch.bfloat16 else x.dtype

    def enter(self, x: Tensor, stream: Stream) -> Tensor:
        """Return the states of `stream` as the layers take them."""
        if self.shared is not None:
            return select_rows(x.to(self._inner_dtype), self.shared.distinct)
        return pad_rows(x.to(self._inner_dtype), self.sizing.rows_for(stream.layout))

    def leave(self, x: Tensor) -> Tensor:
        """Return the last layer's states as the rest of the model takes them."""
        if len(x) > self._real_rows:
            x = x[: self._real_rows]
        return x.to(self._outer_dtype)
