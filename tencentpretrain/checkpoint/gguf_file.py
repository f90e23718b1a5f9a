"""One of our causal models as a GGUF file, which llama.cpp and Ollama run."""

import contextlib
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.huggingface.family import Family
from tencentpretrain.checkpoint.huggingface.fitting import choose_family
from tencentpretrain.checkpoint.huggingface.standardize import standardize
from tencentpretrain.checkpoint.huggingface.writing import check_range
from tencentpretrain.checkpoint.keys import LM_OUTPUT, WORDS, list_names
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.layers.attention import head_size_of
from tencentpretrain.layers.rotary import Rotary
from tencentpretrain.model import Model
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.gguf_vocabulary import add_vocabulary

logger = logging.getLogger(__name__)

_LAYOUTS = ("llama", "qwen2", "qwen3")  # transformers and llama.cpp have the same names for them.
_ONLY_THOSE = "GGUF is written only for the llama, qwen2 and qwen3 layouts"
_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}


def import_gguf() -> Any:
    """Import the gguf package, or name its extra."""
    return import_extra("gguf", "gguf", "writing GGUF")


def write_gguf(path: Path, model: Model, tokenizer: Tokenizer, dtype: str) -> str:
    """Write the model with its matrices in `dtype`, and return the name of its layout."""
    gguf = import_gguf()
    config, tensors = standardize(model)
    family = _choose_layout(config)
    writer = gguf.GGUFWriter(None, family.model_type)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_TYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, config)
    _add_rotary(writer, config, family.model_type)
    add_vocabulary(writer, tokenizer, config.require("vocab_size"))
    _add_weights(writer, _under_their_names(tensors, config, family), dtype)
    with write_atomically(path) as file, contextlib.closing(writer):
        writer.write_header_to_file(Path(file.name))  # It takes only a path, so it opens the same file again.
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return family.model_type


def _choose_layout(config: ModelConfig) -> Family:
    """Return the model's family, and refuse by name what transformers has but llama.cpp does not."""
    if config.target != ("lm",):
        raise InputError(f'{_ONLY_THOSE} with the target ["lm"], not {json.dumps(config.target)}')
    try:
        family = choose_family(dataclasses.replace(config, huggingface_type=None))  # A Mistral may be a LLaMA.
    except InputError as error:
        raise InputError(f"{_ONLY_THOSE}, and {error}") from error
    if family.model_type not in _LAYOUTS:
        raise InputError(f"{_ONLY_THOSE}, and this model's is {family.model_type}")
    fits = {
        "mask": config.mask == "causal",
        "hidden_act": config.hidden_act == "silu",
        "local_attention_window": not config.local_layers,
    }
    if family.model_type == "qwen2":
        fits["attention_head_size"] = head_size_of(config) * config.require("heads_num") == config.hidden_size
    if faults := [f"{name} {json.dumps(getattr(config, name))}" for name in fits if not fits[name]]:
        raise InputError(f"llama.cpp's {family.model_type} cannot have {', '.join(faults)}")
    return family


def _add_sizes(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_seq_length)
    writer.add_block_count(config.layers_num)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.feedforward_size)
    writer.add_head_count(config.heads_num)
    writer.add_head_count_kv(config.local_kv_heads_num or config.heads_num)
    writer.add_key_length(head_size_of(config))
    writer.add_value_length(head_size_of(config))
    writer.add_layer_norm_rms_eps(config.layernorm_eps)


def _add_rotary(writer: Any, config: ModelConfig, layout: str) -> None:
    head_size, base, scaling = head_size_of(config), config.rotary_base, config.rotary_scaling
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(base)
    if not scaling:
        return
    kind = scaling["rope_type"]
    if kind == "llama3":
        if layout != "llama":
            raise InputError(f"llama.cpp's {layout} cannot have a rotary_scaling of the rope_type llama3")
        slowdowns = Rotary(head_size, base, None).frequencies / Rotary(head_size, base, scaling).frequencies
        writer.add_tensor("rope_freqs.weight", slowdowns.numpy())
        return
    writer.add_rope_scaling_type(import_gguf().RopeScalingType(kind))
    writer.add_rope_scaling_factor(scaling["factor"])
    if kind == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            if scaling.get(key) not in (None, default):
                raise InputError(f"llama.cpp's {layout} cannot have a rotary_scaling with {key} {scaling[key]}")
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])


def _under_their_names(tensors: dict[str, Tensor], config: ModelConfig, family: Family) -> dict[str, Tensor]:
    """Name the tensors as transformers does, from which the gguf package knows llama.cpp's names."""
    gguf = import_gguf()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.model_type.upper()], config.layers_num)
    stored = list(tensors)
    if torch.equal(tensors[f"{LM_OUTPUT}.weight"], tensors[f"{WORDS}.weight"]):
        stored.remove(f"{LM_OUTPUT}.weight")  # llama.cpp then takes the word table.
    theirs = {}
    for link in family.links(config, stored, f"{family.prefix}."):
        (tensor,) = (tensors[name] for name in link.ours)
        if family.model_type != "llama":  # Its llama turns adjacent pairs, as we do; its Qwens are as in transformers.
            tensor = link.codec.write([tensor], config)
        theirs[names.get_name(link.theirs, try_suffixes=(".weight", ".bias"))] = tensor
    return theirs


def _add_weights(writer: Any, tensors: dict[str, Tensor], dtype: str) -> None:
    gguf, unquantized = import_gguf(), []
    for name, tensor in tensors.items():
        own_type = dtype if tensor.dim() > 1 else "fp32"  # llama.cpp takes norms and biases in nothing else.
        if own_type == "q8_0" and tensor.shape[1] % _Q8_BLOCK:
            own_type = "fp16"
            unquantized.append(name)
        check_range(name, tensor, own_type)
        kind = gguf.GGMLQuantizationType[_TYPES[own_type]]
        writer.add_tensor(name, gguf.quants.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
    if unquantized:
        logger.warning("q8_0 needs widths that %d divides, so these are fp16: %s", _Q8_BLOCK, list_names(unquantized))
