"""The transformer encoder. With a causal mask it is also the decoder-only language model."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import cast

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders.base import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of
from tencentpretrain.layers.attention_plan import AttentionPlan, Plan, PositionBias, plan_attention, select_rows
from tencentpretrain.layers.disentangled import DistanceTable, InputConvolution
from tencentpretrain.layers.norms import build_norm
from tencentpretrain.layers.positions import RelativePositionBias, alibi_bias, window_bias
from tencentpretrain.layers.rotary import Rotary
from tencentpretrain.layers.sizing import Sizing
from tencentpretrain.layers.stack import Passage
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.layers.tuning import Tunable


class TransformerEncoder(Encoder, Tunable):
    """Runs a stack of self-attention layers, which share one plan of attention, or two if some are local."""

    own_heads = slice(None)  # Tensor parallelism leaves each rank some.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.sight = config, config.mask
        emb_size, hidden_size, depth = map(config.require, ("emb_size", "hidden_size", "layers_num"))
        if emb_size != hidden_size and not config.factorized_embedding_parameterization:
            raise InputError(
                f"emb_size {emb_size} must equal hidden_size {hidden_size}, "
                "unless factorized_embedding_parameterization is set"
            )
        self.linear = nn.Linear(emb_size, hidden_size) if config.factorized_embedding_parameterization else None
        self.relative_pos_emb = None
        if config.relative_position_embedding:
            self.relative_pos_emb = RelativePositionBias(config, bidirectional=True)
        self.distances = DistanceTable(config) if config.disentangled_attention else None
        self.input_conv = InputConvolution(config) if config.input_conv_size else None
        if config.parameter_sharing:
            self.transformer: nn.Module = TransformerLayer(config)
        else:
            self.transformer = nn.ModuleList(TransformerLayer(config) for _ in range(depth))
        if config.remove_first_layernorm and config.layernorm_positioning == "pre":
            self.layers[0].layer_norm_1 = nn.Identity()
        if self.relative_pos_emb is not None:
            # The original stores the live table under every layer, and an untrained one under the outer name.
            # Among the names of one tensor the last in a file wins, so the outer name is registered first.
            for layer in self.layers:
                layer.relative_pos_emb = self.relative_pos_emb
        self.layer_norm = None if config.layernorm_positioning == "post" else build_norm(config)
        self.is_local = [number in config.local_layers for number in range(depth)]
        self.rotaries: dict[bool, Rotary] = {}  # By whether the layer is local.
        if config.rotary_position_embedding:
            size, scaling = head_size_of(config), config.rotary_scaling
            local_scaling = None if config.remove_local_rotary_scaling else scaling
            self.rotaries[False] = Rotary(size, config.rotary_base, scaling)
            self.rotaries[True] = Rotary(size, config.local_rotary_base or config.rotary_base, local_scaling)

    @property
    def layers(self) -> Sequence[TransformerLayer]:
        """Return the layers in the order in which they run. To replace one, assign to `transformer` or its items."""
        if self.config.parameter_sharing:
            return (cast(TransformerLayer, self.transformer),) * self.config.require("layers_num")
        return tuple(cast(Iterable[TransformerLayer], self.transformer))

    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        passage = Passage(self, self.config, x, stream, rows)
        plans = {is_local: self._plan(stream, is_local, passage) for is_local in sorted(set(self.is_local))}
        layers = self.layers
        numbers = range(len(layers)) if stream.section is None else stream.section.layers
        if self.linear is not None and numbers.start == 0:
            x = self.linear(x).to(x.dtype)
        inputs, x, scores = x, passage.enter(x, stream), None
        for number in numbers:
            own_rows = passage.rows if number == numbers[-1] else None
            x, scores = layers[number](x, plans[self.is_local[number]], own_rows, scores)
            if self.input_conv is not None and number == 0:
                convolved = passage.enter(self.input_conv(inputs, stream.layout), stream)
                x = self.input_conv.layer_norm(x + select_rows(convolved, own_rows))
        x = passage.leave(x)
        return x if self.layer_norm is None or numbers.stop < len(layers) else self.layer_norm(x)

    def _plan(self, stream: Stream, is_local: bool, passage: Passage) -> Plan:
        config, sizing = self.config, passage.sizing
        biases: list[PositionBias] = [] if self.relative_pos_emb is None else [self.relative_pos_emb]
        if config.alibi_position_embedding:
            biases.append(lambda distances: alibi_bias(config.require("heads_num"), distances)[:, self.own_heads])
        if is_local and not self._fits_the_window(stream, sizing):
            biases.append(functools.partial(window_bias, config.require("local_attention_window")))
        turns = self.rotaries[is_local].turns(stream.layout.positions) if self.rotaries else None
        plan = plan_attention(stream, stream, config.mask, biases, turns, sizing)
        if self.distances is not None and isinstance(plan, AttentionPlan):
            plan = dataclasses.replace(plan, distances=self.distances(max(plan.keys.widths), stream.ids.device))
        return dataclasses.replace(plan, shared=passage.shared)

    def _fits_the_window(self, stream: Stream, sizing: Sizing) -> bool:
        """Then the faster kernels serve, with no mask. A cache reaches farther, and a graph must not vary."""
        is_short = stream.layout.longest <= self.config.require("local_attention_window") + 1
        return is_short and stream.cache is None and not sizing.is_compiled
