"""The layers that a sentence model puts after its pooling."""

from torch import Tensor, nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.feed_forward import str2act


class DenseLayers(nn.ModuleList):
    """Applies a linear layer and an activation for each of `dense_sizes`, of which most models have none."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        widths = [width, *config.dense_sizes]
        super().__init__(map(nn.Linear, widths, widths[1:]))
        self._acts = [str2act[name] for name in config.dense_acts]

    def forward(self, x: Tensor) -> Tensor:
        """Map each row by itself."""
        for layer, act in zip(self, self._acts, strict=True):
            x = act(layer(x))
        return x
