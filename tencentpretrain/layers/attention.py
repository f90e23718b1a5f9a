"""The one attention: self or cross, any mask or bias, grouped-query or residual.

Shapes: T tokens, b lines in a rectangle, n query heads, g key-value heads, d head width, Q queries, K keys.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention_plan import AttentionPlan, FlatPlan, Plan, select_rows
from tencentpretrain.layers.disentangled import Distances, distance_scores
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.lora import projection
from tencentpretrain.layers.norms import DEFAULT_EPS, RMSNorm, rms_norm
from tencentpretrain.layers.rotary import rotate
from tencentpretrain.layers.tuning import product_dtype

Scores = list[Tensor | None]
"""Per rectangle, what residual attention hands to the next layer."""

_QUERY, _KEY, _VALUE = range(3)
_LONGEST_FOR_PLAIN_PRODUCTS = 512
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def head_size_of(config: ModelConfig) -> int:
    """Return the width of a head, which by default is an equal share of hidden_size."""
    return config.attention_head_size or config.require("hidden_size") // config.require("heads_num")


def scale_of(config: ModelConfig) -> float:
    """Return the factor on the products of queries and keys."""
    if config.attention_scale is not None:
        return config.attention_scale
    products = 1 + len(config.disentangled_attention)
    return 1.0 if config.remove_attention_scale else (products * head_size_of(config)) ** -0.5


def can_attend_flat(config: ModelConfig, x: Tensor) -> bool:
    """Tell whether FlashAttention serves this device, precision and head size."""
    if not x.is_cuda or product_dtype(x) == torch.float32 or config.has_residual_attention:
        return False
    if config.disentangled_attention:
        return False
    head_fits = head_size_of(config) % 8 == 0 and head_size_of(config) <= 128
    return head_fits and torch.backends.cuda.is_flash_attention_available() and _is_ampere_or_later(x.device)


def cpu_trains_plainly(dropout: float, dtype: torch.dtype, keys: int) -> bool:
    """Tell whether plain products, which keep their scores for the backward pass, beat a CPU's fused attention.

    With dropout the fused kernel falls back to torch's slow one. In 16 bits its backward pass takes four times as long
    at 128 keys, and twice at 512; at 2,048 it can be the faster.
    """
    return dropout > 0 or (dtype.itemsize == 2 and keys <= _LONGEST_FOR_PLAIN_PRODUCTS)


@functools.cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


class Attention(nn.Module):
    """Projects to heads, attends with the kernel that suits the plan and the device, and projects back."""

    def __init__(self, config: ModelConfig, is_residual: bool = False, is_encoders: bool = False) -> None:
        super().__init__()
        hidden, bias = config.require("hidden_size"), not config.remove_transformer_bias
        self.head_size, self.scale, self.is_residual = head_size_of(config), scale_of(config), is_residual
        self.normalizes, self.normalizes_across_heads = config.qk_norm, config.qk_norm_across_heads
        self.heads_num: int = config.require("heads_num")
        self.kv_heads_num = config.local_kv_heads_num or self.heads_num

        heads = {"query": self.heads_num, "key": self.kv_heads_num, "value": self.kv_heads_num}
        self.linear_layers = nn.ModuleList(
            projection(role, hidden, count * self.head_size, bias or config.has_qkv_bias, config)
            for role, count in heads.items()
        )
        self.final_linear = projection("output", self.heads_num * self.head_size, hidden, bias, config)
        self.dropout = Dropout(config.dropout)
        self.distance_terms, self.distance_layers = config.disentangled_attention if is_encoders else (), None
        if self.distance_terms and config.has_disentangled_projections:
            width = self.heads_num * self.head_size
            self.distance_layers = nn.ModuleDict({term: nn.Linear(hidden, width) for term in self.distance_terms})
        self.query_layer_norm = self.key_layer_norm = None
        if config.qk_norm and config.qk_norm_gain:
            counts = (self.heads_num, self.kv_heads_num) if config.qk_norm_across_heads else (1, 1)
            self.query_layer_norm = RMSNorm(counts[0] * self.head_size, config.layernorm_eps)
            self.key_layer_norm = RMSNorm(counts[1] * self.head_size, config.layernorm_eps)

    def forward(
        self,
        x: Tensor,
        plan: Plan,
        memory: Tensor | None = None,
        rows: Tensor | None = None,
        previous: Scores | None = None,
    ) -> tuple[Tensor, Scores]:
        """Attend from x to itself, or to `memory`. Only `rows` of the result are computed in full and returned."""
        x = x.to(product_dtype(x))  # Autocast would cast it anew for each product.
        memory = None if memory is None else memory.to(x.dtype)
        if plan.shared is not None:
            rows = select_rows(plan.shared.distinct, rows)
        if isinstance(plan, FlatPlan):
            return self.final_linear(select_rows(self._attend_flat(x, plan, memory), rows)), []
        queries = plan.queries.split(self._heads(_QUERY, x, plan))
        pairs = self._own_pairs(x, plan) if memory is None else self._memory_pairs(memory, plan)
        contexts, scores = [], []
        projected = self._project_distances(plan.distances) if plan.distances else {}
        for number, (query, (key, value)) in enumerate(zip(queries, pairs, strict=True)):
            query, key, value = (part.transpose(1, 2) for part in (query, key, value))  # [b, n or g, Q or K, d]
            bias, score = plan.biases[number], None
            if plan.distances:
                bias = self._with_distances(bias, query, key, projected, plan.distances.rows)
            if self._needs_plain_products(query, key):
                context, score = self._attend_plainly(query, key, value, bias, previous[number] if previous else None)
            else:
                context = self._attend_fused(query, key, value, bias, plan)
            contexts.append(context.transpose(1, 2).flatten(2))
            scores.append(score)
        return self.final_linear(select_rows(plan.queries.join(contexts), rows)), scores

    def _heads(self, role: int, x: Tensor, plan: Plan) -> Tensor:
        """Project to [T, n or g, d]. Queries and keys come ready to be compared."""
        heads = self.linear_layers[role](x).unflatten(1, (-1, self.head_size))
        if self.normalizes and role != _VALUE:
            norm = self.query_layer_norm if role == _QUERY else self.key_layer_norm
            rows = heads.flatten(1) if self.normalizes_across_heads else heads
            heads = (rms_norm(rows, None, DEFAULT_EPS) if norm is None else norm(rows)).view(heads.shape)
        if plan.shared is not None:
            heads = select_rows(heads, plan.shared.origins)
        return heads if plan.turns is None or role == _VALUE else rotate(heads, plan.turns)

    def _project_distances(self, distances: Distances) -> dict[str, Tensor]:
        shared = {"c2p": self.linear_layers[_KEY], "p2c": self.linear_layers[_QUERY]}
        layers, vectors = self.distance_layers or shared, self.dropout(distances.vectors)
        return {term: layers[term](vectors) * self.scale for term in self.distance_terms}

    def _with_distances(
        self, bias: Tensor | None, query: Tensor, key: Tensor, projected: dict[str, Tensor], rows: Tensor
    ) -> Tensor:
        rows, terms = rows[: key.shape[2], : key.shape[2]], [] if bias is None else [bias]
        if "c2p" in projected:
            terms.append(distance_scores(query, projected["c2p"], rows))
        if "p2c" in projected:
            terms.append(distance_scores(key, projected["p2c"], rows.T).mT)
        return functools.reduce(torch.add, terms)

    def _own_pairs(self, x: Tensor, plan: AttentionPlan) -> Iterable[tuple[Tensor, ...]]:
        """Return the keys and values for each rectangle, as [b, K, g, d]."""
        key, value = self._heads(_KEY, x, plan), self._heads(_VALUE, x, plan)
        if plan.cache is not None:
            so_far = plan.cache.extend(torch.cat([key, value], dim=1))
            if plan.cache.is_continuing:
                return [so_far.chunk(2, dim=2)]
        return list(zip(plan.keys.split(key), plan.keys.split(value), strict=True))

    def _memory_pairs(self, memory: Tensor, plan: AttentionPlan) -> Iterable[tuple[Tensor, ...]]:
        if plan.cache is not None and plan.cache.is_continuing:
            return [plan.cache.recall(plan.keys.widths[0]).chunk(2, dim=2)]
        keys, values = (plan.keys.split(self._heads(role, memory, plan)) for role in (_KEY, _VALUE))
        if plan.cache is not None:
            plan.cache.remember(torch.cat([keys[0], values[0]], dim=2))
        return list(zip(keys, values, strict=True))

    def _attend_flat(self, x: Tensor, plan: FlatPlan, memory: Tensor | None) -> Tensor:
        """FlashAttention takes the stream as it is. torch's public varlen_attn is this kernel without its dropout."""
        source = x if memory is None else memory
        context, *_ = torch.ops.aten._flash_attention_forward(
            *(self._heads(_QUERY, x, plan), self._heads(_KEY, source, plan), self._heads(_VALUE, source, plan)),
            *(plan.query_offsets, plan.key_offsets, plan.longest_query, plan.longest_key),
            *(self.dropout.rate if self.training else 0.0, plan.is_causal, False),
            scale=self.scale,
        )
        return context.flatten(1)

    def _needs_plain_products(self, query: Tensor, key: Tensor) -> bool:
        if self.is_residual:  # The fused kernel hides its scores.
            return True
        return query.is_cpu and self.training and cpu_trains_plainly(self.dropout.rate, query.dtype, key.shape[2])

    def _attend_fused(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, plan: AttentionPlan
    ) -> Tensor:
        if self.training:
            key, value = self._per_query_head(key), self._per_query_head(value)
        mask = None if plan.is_plain_causal or bias is None else bias.to(query.dtype)
        rate = self.dropout.rate if self.training else 0.0
        options: dict[str, Any] = {"scale": self.scale, "enable_gqa": key.shape[1] < query.shape[1]}
        with sdpa_kernel(_CUDNN_FIRST, set_priority=True) if plan.prefers_cudnn else contextlib.nullcontext():
            return F.scaled_dot_product_attention(query, key, value, mask, rate, plan.is_plain_causal, **options)

    def _attend_plainly(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        key, value = self._per_query_head(key), self._per_query_head(value)
        scores = _attention_scores(query, key, bias, self.scale)
        if self.is_residual:  # These add up over the layers.
            scores = scores.float() if earlier is None else scores + earlier
        weights = self.dropout(scores.softmax(-1).to(value.dtype))
        return weights @ value, scores if self.is_residual else None

    def _per_query_head(self, heads: Tensor) -> Tensor:
        """Repeat the heads [b, g, K, d] to [b, n, K, d]."""
        repeats = self.heads_num // self.kv_heads_num
        return heads if repeats == 1 else heads.repeat_interleave(repeats, dim=1)


def _attention_scores(query: Tensor, key: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Return `scale * query @ key.mT + bias` as [b, n, Q, K], in the type of `query`."""
    bias = None if bias is None else bias.to(query.dtype)
    if not torch.compiler.is_compiling():
        return _Scores.apply(query, key, bias, scale)
    scores = (query * scale) @ key.contiguous().mT
    return scores if bias is None else scores + bias


class _Scores(torch.autograd.Function):
    """The products take the scale and the bias along, which autograd would apply in passes of their own."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        shape = (*query.shape[:3], key.shape[2])
        query, key = query.flatten(0, 1), key.flatten(0, 1)
        ctx.save_for_backward(query, key)
        ctx.scale, ctx.bias_shape = scale, None if bias is None else bias.shape
        if bias is None:
            return _scaled_product(query, key.mT, scale).view(shape)
        return torch.baddbmm(bias.expand(shape).flatten(0, 1), query, key.mT, alpha=scale).view(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (query, key), flat = ctx.saved_tensors, grad.flatten(0, 1)
        grad_query = _scaled_product(flat, key, ctx.scale).unflatten(0, grad.shape[:2])
        grad_key = _scaled_product(flat.mT, query, ctx.scale).unflatten(0, grad.shape[:2])
        return grad_query, grad_key, grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)
