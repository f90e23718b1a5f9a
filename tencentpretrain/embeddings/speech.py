"""The part that embeds speech: convolutions over time, each of which halves the length."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tencentpretrain.batch import Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError


class SpeechEmbedding(nn.Module):
    """Turns frames of audio features into fewer vectors, as in Speech2Text."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        size, channels, kernels = config.require("emb_size"), config.conv_channels, config.conv_kernel_sizes
        if not len(channels) == len(kernels) == config.conv_layers_num:
            raise InputError(
                f"conv_channels {[*channels]} and conv_kernel_sizes {[*kernels]} must each have conv_layers_num "
                f"{config.conv_layers_num} entries"
            )
        if channels[-1] not in (size, 2 * size) or (channels[-1] > size and any(count % 2 for count in channels)):
            raise InputError(
                f"conv_channels {[*channels]} must end in emb_size {size}, or be even and end in twice that"
            )
        self.is_gated = channels[-1] > size
        outputs = [count // 2 if self.is_gated else count for count in channels]
        shapes = zip([config.audio_feature_size, *outputs[:-1]], channels, kernels, strict=True)
        layers = [nn.Conv1d(inputs, count, taps, stride=2, padding=taps // 2) for inputs, count, taps in shapes]
        self.conv = nn.ModuleDict({"conv_layers": nn.ModuleList(map(nn.Sequential, layers))})
        self.scale = math.sqrt(size) if config.scale_embedding or "sinusoidalpos" in config.embedding else 1.0

    def forward(self, stream: Stream) -> Tensor:
        """Convolve the features [B, frames, bins], and return the real outputs as [T, E]."""
        config, x, frames = self.config, stream.media, stream.frames
        if x is None or frames is None:
            raise InputError("this model reads speech, not text or images")
        # The original pads to max_audio_frames, and its last real outputs see some of that. This much gives the same.
        reach = sum(taps << depth for depth, taps in enumerate(config.conv_kernel_sizes))
        x = F.pad(x.mT, (0, max(0, min(reach, config.max_audio_frames - x.shape[1]))))
        for layer in self.conv["conv_layers"].children():
            x = layer(x.to(next(layer.parameters()).dtype))
            x = F.glu(x, dim=1) if self.is_gated else F.gelu(x)
            if config.exact_speech_length:
                frames = (frames + 1) // 2
                x = x * (torch.arange(x.shape[2], device=x.device) < frames[:, None, None])
        return stream.layout.unpad(x.mT) * self.scale
