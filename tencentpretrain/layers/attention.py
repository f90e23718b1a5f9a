"""The one attention: self or cross, any mask or bias, grouped-query or residual.

Shapes: T tokens, b sequences in a group, n query heads, g key-value heads, d head width, Q queries, K keys.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention_plan import AttentionPlan, FlatPlan, Plan, select_rows
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.linear import Linear
from tencentpretrain.layers.lora import projection
from tencentpretrain.layers.rotary import rotate

Scores = list[Tensor | None]
"""Per group, what residual attention hands to the next layer."""


def head_size_of(config: ModelConfig) -> int:
    return config.attention_head_size or config.require("hidden_size") // config.require("heads_num")


def scale_of(config: ModelConfig) -> float:
    return 1.0 if config.remove_attention_scale else head_size_of(config) ** -0.5


def can_attend_flat(config: ModelConfig, x: Tensor) -> bool:
    """Whether FlashAttention serves this device, precision and head size."""
    is_narrow = x.dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    fits = head_size_of(config) % 8 == 0 and head_size_of(config) <= 128 and not config.has_residual_attention
    return (
        x.is_cuda
        and is_narrow
        and fits
        and torch.backends.cuda.is_flash_attention_available()
        and _is_ampere_or_later(x.device)
    )


@functools.cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, is_residual: bool = False) -> None:
        super().__init__()
        hidden, bias = config.require("hidden_size"), not config.remove_transformer_bias
        self.head_size, self.scale, self.is_residual = head_size_of(config), scale_of(config), is_residual
        self.normalizes = config.qk_norm
        self.heads_num: int = config.require("heads_num")
        self.kv_heads_num = config.local_kv_heads_num or self.heads_num

        heads = {"query": self.heads_num, "key": self.kv_heads_num, "value": self.kv_heads_num}
        self.linear_layers = nn.ModuleList(
            projection(role, hidden, count * self.head_size, bias or config.has_qkv_bias, config)
            for role, count in heads.items()
        )
        self.final_linear = projection("output", self.heads_num * self.head_size, hidden, bias, config)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        plan: Plan,
        memory: Tensor | None = None,
        rows: Tensor | None = None,
        previous: Scores | None = None,
    ) -> tuple[Tensor, Scores]:
        """Attend from x to itself, or to `memory`. Only `rows` of the result are computed in full and returned."""
        if isinstance(plan, FlatPlan):
            return self.final_linear(select_rows(self._attend_flat(x, plan, memory), rows)), []
        groups = self._own_groups(x, plan) if memory is None else self._cross_groups(x, memory, plan)
        contexts, scores = [], []
        for group, bias, earlier in zip(groups, plan.biases, previous or [None] * len(groups), strict=True):
            query, key, value = (part.transpose(1, 2) for part in group)  # [b, n or g, Q or K, d]
            context, score = self._attend(query, key, value, bias, earlier, plan.is_plain_causal)
            contexts.append(context.transpose(1, 2).flatten(2))
            scores.append(score)
        return self.final_linear(select_rows(plan.queries.join(contexts), rows)), scores

    def _own_groups(self, x: Tensor, plan: AttentionPlan) -> list[Sequence[Tensor]]:
        """Queries, keys and values for each group, as [b, Q or K, n or g, d]."""
        n, g, cache = self.heads_num, self.kv_heads_num, plan.cache
        heads = self._project(x, 0, 3, fuse=cache is None)  # [T, n + 2g, d]
        if plan.turns is not None or self.normalizes:
            compared, values = heads.split([n + g, g], dim=1)
            heads = torch.cat([self._prepare(compared, plan.turns), values], dim=1)
        if cache is not None:
            pairs = cache.extend(heads[:, n:])
            if cache.is_continuing:
                return [(heads[:, None, :n], *pairs.split([g, g], dim=2))]
        return [rectangle.split([n, g, g], dim=2) for rectangle in plan.queries.split(heads)]

    def _cross_groups(self, x: Tensor, memory: Tensor, plan: AttentionPlan) -> list[Sequence[Tensor]]:
        cache, queries = plan.cache, plan.queries.split(self._prepare(self._project(x, 0, 1, fuse=False)))
        if cache is not None and cache.is_continuing:
            pairs = [cache.recall(width=plan.keys.shapes[0][1])]
        else:
            heads = self._project(memory, 1, 3, fuse=True)
            if self.normalizes:
                keys, values = heads.chunk(2, dim=1)
                heads = torch.cat([self._prepare(keys), values], dim=1)
            pairs = plan.keys.split(heads)
            if cache is not None:
                cache.remember(pairs[0])
        return [(query, *pair.chunk(2, dim=2)) for query, pair in zip(queries, pairs, strict=True)]

    def _attend_flat(self, x: Tensor, plan: FlatPlan, memory: Tensor | None) -> Tensor:
        """FlashAttention takes the stream as it is. torch's public varlen_attn is this kernel without its dropout."""
        n, g = self.heads_num, self.kv_heads_num
        if memory is None:
            query, key, value = self._project(x, 0, 3, fuse=True).split([n, g, g], dim=1)
        else:
            query, (key, value) = (
                self._project(x, 0, 1, fuse=False),
                self._project(memory, 1, 3, fuse=True).chunk(2, dim=1),
            )
        context, *_ = torch.ops.aten._flash_attention_forward(
            *(self._prepare(query, plan.turns), self._prepare(key, plan.turns), value),
            *(plan.query_offsets, plan.key_offsets, plan.longest_query, plan.longest_key),
            *(self.dropout.rate if self.training else 0.0, plan.is_causal, False),
            scale=self.scale,
        )
        return context.flatten(1)

    def _prepare(self, heads: Tensor, turns: Tensor | None = None) -> Tensor:
        """Queries or keys [T, heads, d], ready to be compared."""
        if self.normalizes:
            heads = F.rms_norm(heads, (self.head_size,), eps=1e-6).to(heads.dtype)
        return heads if turns is None else rotate(heads, turns)

    def _project(self, x: Tensor, start: int, stop: int, fuse: bool) -> Tensor:
        """Query, key and value projections `start` to `stop`, side by side and cut into heads."""
        layers: list[nn.Linear] = list(self.linear_layers)[start:stop]  # type: ignore[assignment]
        # One product instead of three; for a single new token, joining the weights would cost more than it saves.
        # The batch has no say, because ZeRO 3 needs all ranks to choose alike.
        if fuse and all(type(layer) is Linear for layer in layers):
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            projected = F.linear(x, torch.cat([layer.weight for layer in layers]), bias)
        else:
            projected = torch.cat([layer(x) for layer in layers], dim=1)
        return projected.unflatten(1, (-1, self.head_size))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, earlier: Tensor | None, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        repeats = self.heads_num // self.kv_heads_num
        if repeats > 1 and (self.training or self.is_residual):
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        # The fused kernel hides its scores, and on a CPU it falls back to torch's slow dropout.
        if not self.is_residual and not (self.dropout.is_active and query.device.type == "cpu"):
            mask = None if is_causal or bias is None else bias.to(query.dtype)
            rate = self.dropout.rate if self.training else 0.0
            options: dict[str, Any] = {"scale": self.scale, "enable_gqa": key.shape[1] < query.shape[1]}
            return F.scaled_dot_product_attention(query, key, value, mask, rate, is_causal, **options), None
        scores = (query * self.scale) @ key.transpose(2, 3)  # [b, n, Q, K]
        for addend in (bias, earlier):
            if addend is not None:
                scores = scores + addend
        weights = self.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype))
        return weights @ value, scores if self.is_residual else None
