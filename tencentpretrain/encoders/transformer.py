"""The transformer encoder. With a causal mask it is also the decoder-only language model."""

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders.base import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention import head_size_of, scale_of
from tencentpretrain.layers.attention_plan import AttentionPlan, plan_attention
from tencentpretrain.layers.norms import build_norm
from tencentpretrain.layers.positions import RelativePositionBias, alibi_bias, rotary_turns
from tencentpretrain.layers.transformer import TransformerLayer


class TransformerEncoder(Encoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.sight = config, config.mask
        emb_size, hidden_size, depth = map(config.require, ("emb_size", "hidden_size", "layers_num"))
        if emb_size != hidden_size and not config.factorized_embedding_parameterization:
            raise InputError(
                f"emb_size {emb_size} must equal hidden_size {hidden_size}, "
                "unless factorized_embedding_parameterization is set"
            )
        if config.rotary_position_embedding and head_size_of(config) % 2:
            raise InputError(f"rotary_position_embedding needs an even head size, not {head_size_of(config)}")
        self.linear = nn.Linear(emb_size, hidden_size) if config.factorized_embedding_parameterization else None
        self.relative_pos_emb = None
        if config.relative_position_embedding:
            buckets_num, heads_num = config.relative_attention_buckets_num, config.require("heads_num")
            self.relative_pos_emb = RelativePositionBias(buckets_num, heads_num, bidirectional=True)
        if config.parameter_sharing:
            self.layers = [TransformerLayer(config)] * depth
            self.transformer: nn.Module = self.layers[0]
        else:
            self.layers = [TransformerLayer(config) for _ in range(depth)]
            self.transformer = nn.ModuleList(self.layers)
        if self.relative_pos_emb is not None:
            # The original stores the live table under every layer, and an untrained one under the outer name.
            # Among the names of one tensor the last in a file wins, so the outer name is registered first.
            for layer in self.layers:
                layer.relative_pos_emb = self.relative_pos_emb
        self.layer_norm = build_norm(config) if config.layernorm_positioning == "pre" else None

    def forward(self, x: Tensor, stream: Stream, rows: Tensor | None = None) -> Tensor:
        plan, scores = self._plan(stream), None
        if self.linear is not None:
            x = self.linear(x)
        for number, layer in enumerate(self.layers, 1):
            x, scores = layer(x, plan, rows if number == len(self.layers) else None, scores)
        return x if self.layer_norm is None else self.layer_norm(x)

    def _plan(self, stream: Stream) -> AttentionPlan:
        config, length, device = self.config, stream.layout.longest, stream.ids.device
        bias = turns = None
        if self.relative_pos_emb is not None:
            bias = self.relative_pos_emb(length, device) * scale_of(config)  # The original adds it before scaling.
        if config.alibi_position_embedding:
            alibi = alibi_bias(config.require("heads_num"), length, device)
            bias = alibi if bias is None else bias + alibi
        if config.rotary_position_embedding:
            turns = rotary_turns(stream.layout.positions, head_size_of(config))
        return plan_attention(stream, stream, config.mask, bias, turns)
