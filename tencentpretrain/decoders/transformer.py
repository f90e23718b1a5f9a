"""The transformer decoder."""

from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.layers.attention_plan import plan_attention
from tencentpretrain.layers.norms import RMSNorm, build_outer_norm
from tencentpretrain.layers.positions import RelativePositionBias
from tencentpretrain.layers.stack import Passage
from tencentpretrain.layers.transformer import TransformerLayer
from tencentpretrain.layers.tuning import Tunable


class TransformerDecoder(Tunable):
    """Each layer attends causally to the target so far, and then to the whole source."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        emb_size, hidden_size, depth = map(config.require, ("emb_size", "hidden_size", "decoder_layers_num"))
        if emb_size != hidden_size:
            raise InputError(f"a decoder needs emb_size {emb_size} to equal hidden_size {hidden_size}")
        self.transformer_decoder = nn.ModuleList(TransformerLayer(config, is_decoder=True) for _ in range(depth))
        self.layer_norm = self.self_pos_emb = None
        if config.layernorm_positioning != "post":
            # Even `rms` models end in a `normal` norm, in the original and so in its checkpoints.
            is_t5 = config.layernorm == "t5"
            self.layer_norm = RMSNorm(hidden_size) if is_t5 else build_outer_norm(config, hidden_size)
        if config.relative_position_embedding:
            self.self_pos_emb = RelativePositionBias(config, bidirectional=False)

    def forward(self, x: Tensor, stream: Stream, encoded: Tensor, source: Stream, rows: Tensor | None = None) -> Tensor:
        """Map [T, H] to [rows, H], reading `encoded`, the states of `source`."""
        passage = Passage(self, self.config, x, stream, rows)
        biases = [] if self.self_pos_emb is None else [self.self_pos_emb]
        plan = plan_attention(stream, stream, "causal", biases, sizing=passage.sizing)
        cross_plan = plan_attention(stream, source, "fully_visible", sizing=passage.sizing)
        x, memory = passage.enter(x, stream), (passage.enter(encoded, source), cross_plan)
        for number, layer in enumerate(self.transformer_decoder, 1):
            x, _ = layer(x, plan, passage.rows if number == len(self.transformer_decoder) else None, memory=memory)
        x = passage.leave(x)
        return x if self.layer_norm is None else self.layer_norm(x)
