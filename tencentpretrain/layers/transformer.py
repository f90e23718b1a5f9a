"""One transformer layer, for encoders and decoders alike."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention import Attention, Scores
from tencentpretrain.layers.attention_plan import Plan, select_rows
from tencentpretrain.layers.dropout import Dropout
from tencentpretrain.layers.feed_forward import str2feed_forward
from tencentpretrain.layers.norms import Gain, build_norm
from tencentpretrain.layers.tuning import Tunable, compiled, let_vary

Memory = tuple[Tensor, Plan]
"""The encoder's output, and the plan for attending to it."""


class TransformerLayer(Tunable):
    """Runs self-attention, a decoder's cross-attention and a feed-forward block, each with a norm and a residual."""

    def __init__(self, config: ModelConfig, is_decoder: bool = False) -> None:
        super().__init__()
        positioning = config.layernorm_positioning
        self.is_pre_norm = positioning != "post"
        self.self_attn = Attention(config, config.has_residual_attention and not is_decoder, is_encoders=not is_decoder)
        self.context_attn = Attention(config) if is_decoder else None
        self.feed_forward = str2feed_forward[config.feed_forward](config)

        def norm(is_present: bool) -> nn.Module:
            return build_norm(config) if is_present else nn.Identity()

        self.layer_norm_1 = norm(positioning != "output")
        self.layer_norm_2 = norm(positioning != "output")
        self.layer_norm_3 = norm(positioning != "output") if is_decoder else None
        has_output_norms = positioning in ("sandwich", "output")
        self.attended_layer_norm = norm(has_output_norms)
        self.context_layer_norm = norm(has_output_norms and is_decoder)
        self.fed_layer_norm = norm(has_output_norms)
        if config.has_layer_scale and not has_output_norms:
            self.attended_layer_norm, self.fed_layer_norm = (Gain(config.require("hidden_size")) for _ in range(2))
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        plan: Plan,
        rows: Tensor | None = None,
        previous: Scores | None = None,
        memory: Memory | None = None,
    ) -> tuple[Tensor, Scores | None]:
        """Map [T, H] to [rows, H]. After the last attention, rows do not interact, so the others are dropped there."""
        forward = TransformerLayer._forward  # Unbound, so that all layers of a kind share one graph.
        if self.runs_compiled:
            forward = compiled(forward, draws_eagerly=x.is_cpu)  # There it draws only the seeds of its masks.
            for tensor in (x, rows, memory[0] if memory else None):
                let_vary(tensor, 0)
        if self.tuning.recomputes and self.training:
            return checkpoint(forward, self, x, plan, rows, previous, memory, use_reentrant=False)
        return forward(self, x, plan, rows, previous, memory)

    def _forward(
        self, x: Tensor, plan: Plan, rows: Tensor | None, previous: Scores | None, memory: Memory | None
    ) -> tuple[Tensor, Scores | None]:
        norm, early_rows = self.layer_norm_1, rows if memory is None else None
        change, scores = self.self_attn(self._enter(x, norm), plan, rows=early_rows, previous=previous)
        x = self._leave(select_rows(x, early_rows), self.attended_layer_norm(change), norm)
        if self.context_attn is not None and memory is not None:
            norm, (encoded, cross_plan) = self.layer_norm_2, memory
            change, _ = self.context_attn(self._enter(x, norm), cross_plan, encoded, rows)
            x = self._leave(select_rows(x, rows), self.context_layer_norm(change), norm)
        norm = self.layer_norm_3 or self.layer_norm_2
        x = self._leave(x, self.fed_layer_norm(self.feed_forward(self._enter(x, norm))), norm)
        return x, scores if self.self_attn.is_residual else None

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.is_pre_norm else x

    def _leave(self, x: Tensor, change: Tensor, norm: nn.Module) -> Tensor:
        x = self.dropout(change, residual=x)
        return x if self.is_pre_norm else norm(x)
