"""The arithmetic that a training step needs, for model FLOPs utilisation.

It counts the matrix products of the forward and backward pass at 6 per weight and row, and attention's two, of which
a causal mask needs half. Padding, recomputation, the optimizer and the last layer's skipped rows do not count.
"""

import math

from torch import nn

from tencentpretrain.batch import Batch
from tencentpretrain.encoders.transformer import TransformerEncoder
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.model import Model
from tencentpretrain.runtime.shards import full_shape


class FlopCounter:
    """Estimates the operations of one model's training step on a batch."""

    def __init__(self, model: Model) -> None:
        sides = model.encoder.children() if model.config.encoder == "dual" else ()
        stacks = {"src": model.encoder, "tgt": model.decoder, **{f"src_{at}": one for at, one in enumerate(sides)}}
        stacks.setdefault("src_1", stacks.get("src_0"))  # A shared tower is listed once.
        self._stacks = {name: _Stack(one, is_causal=name == "tgt") for name, one in stacks.items() if one is not None}
        self._heads = {term: _weights(head) for head in model.targets.values() for term in head.terms}
        self._is_pooled = model.config.pooling in ("mean", "max") and not {"mlm", "lm"} & model.targets.keys()

    def __call__(self, batch: Batch) -> float:
        if batch.is_filler:
            return 0
        total = sum(6 * weights * len(batch.labels.get(term, ())) for term, weights in self._heads.items())
        read_rows = sum(len(batch.labels.get(term, ())) for term in self._heads)
        for name, stream in batch.streams.items():
            stack, lengths, tokens = self._stacks[name], stream.layout.lengths, stream.layout.tokens
            skips_rows = read_rows > 0 and not self._is_pooled and (name != "src" or "tgt" not in batch.streams)
            skipped = max(0, tokens - read_rows) if skips_rows else 0
            total += 6 * (stack.weights * tokens - stack.last_weights * skipped)
            total += stack.per_pair * int(lengths @ lengths)
            if name == "tgt":  # Cross-attention; its keys and values are made of the source's rows.
                source = batch.streams["src"].layout
                total += 2 * stack.per_pair * int(lengths @ source.lengths)
                total += 6 * stack.memory_weights * (source.tokens - tokens)
        return total


class _Stack:
    def __init__(self, stack: nn.Module, is_causal: bool) -> None:
        layers = [one for one in stack.modules() if isinstance(one, TransformerLayer)]
        if isinstance(stack, TransformerEncoder):
            layers, is_causal = list(stack.layers), stack.sight == "causal"  # A shared layer counts at each use.
        self.weights = sum(map(_weights, layers)) if layers else _weights(stack)
        last = layers[-1:]
        self.last_weights = sum(_weights(one.feed_forward) + _weights(one.self_attn.final_linear) for one in last)
        per_pair = sum(12 * layer.self_attn.heads_num * layer.self_attn.head_size for layer in layers)
        self.per_pair = per_pair // 2 if is_causal else per_pair
        self.memory_weights = sum(_weights(one.context_attn.linear_layers[1:]) for one in layers if one.context_attn)


def _weights(module: nn.Module) -> int:
    return sum(math.prod(shape) for shape in map(full_shape, module.parameters()) if len(shape) > 1)
