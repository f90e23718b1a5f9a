"""Refuse a model that cannot fit before building it, which would fill the memory until the system ends the process."""

import os

import torch

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.runtime import distributed

_LEAST_BYTES_PER_WEIGHT = 2
_GATES = {"rnn": 1, "birnn": 1, "gru": 3, "bigru": 3, "lstm": 4, "bilstm": 4, "gatedcnn": 1}


def machine_memory() -> int:
    """Return this machine's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_model_fits(config: ModelConfig) -> None:
    """Raise if the weights alone, at half width and shared among all ranks, exceed this machine's memory."""
    if torch.get_default_device().type != "cpu":
        return
    weights = max(map(_fewest_weights, config.sides))
    memory = machine_memory()
    if weights * _LEAST_BYTES_PER_WEIGHT > memory * distributed.size():
        raise InputError(
            f"the model would have over {weights:,} weights, too many for this machine's {memory / 2**30:.0f} GiB of "
            "memory; check its sizes, such as layers_num, hidden_size and max_seq_length"
        )


def _fewest_weights(config: ModelConfig) -> int:
    """Count only the largest tables and matrices, so that no model that fits is refused."""
    hidden, rows = config.hidden_size or 0, 0
    if "word" in config.embedding:
        rows += config.vocab_size or 0
    if "pos" in config.embedding:
        rows += config.max_seq_length
    if "seg" in config.embedding:
        rows += config.segments_num
    attention = (config.attention_head_size or 0) * (config.heads_num or 0) or hidden
    block = 2 * hidden * (attention + (config.feedforward_size or 0))
    weights = rows * (config.emb_size or 0)
    if config.encoder == "transformer":
        weights += block * (1 if config.parameter_sharing else config.layers_num or 0)
    else:
        weights += _GATES.get(config.encoder, 0) * (config.layers_num or 0) * hidden**2 // 2
    if config.decoder == "transformer":
        weights += block * (config.decoder_layers_num or 0)
    return weights
