"""LoRA adapters in peft's layout, in and out."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface.families import str2family
from tencentpretrain.checkpoint.huggingface.family import Family, Link
from tencentpretrain.checkpoint.huggingface.generation import GENERATION_FILE, read_generation
from tencentpretrain.checkpoint.huggingface.standardize import qk_scale
from tencentpretrain.checkpoint.huggingface.unmet import spell, unmet_keys
from tencentpretrain.checkpoint.keys import ATTENDED, DOWN, GATE, KEY, QUERY, UP, VALUE, list_names
from tencentpretrain.checkpoint.new_tokens import TABLES, new_tokens_of
from tencentpretrain.checkpoint.torch_file import read_tensors
from tencentpretrain.checkpoint.weights import Checkpoint
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import PEFT_CONFIG, PEFT_WEIGHTS, fetch, holds_only_an_adapter
from tencentpretrain.files.json_text import read_object
from tencentpretrain.layers.lora import ADAPTER_SETTINGS
from tencentpretrain.tokenizers import str2tokenizer
from tencentpretrain.tokenizers.huggingface import has_tokenizer, read_huggingface

PREFIX = "base_model.model."
_ROLES = {QUERY: "query", KEY: "key", VALUE: "value", ATTENDED: "output", GATE: "gate", UP: "up", DOWN: "down"}
_FACTOR = re.compile(rf"{re.escape(PREFIX)}(.*)\.lora_([AB])\.weight")
_ADVICE = "fold the adapter in with peft's merge_and_unload"
_REQUIRED = {"peft_type": "LORA", "bias": "none"}
# These are read, or say only which layers have factors, which the weights show too.
_KNOWN = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type"),
    *("auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "eva_config"),
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # Other ways to start also change its weights.


def is_peft(path: str) -> bool:
    """Tell a folder or hf:NAME that holds an adapter, and no model."""
    if not (path.startswith("hf:") or Path(path, PEFT_CONFIG).is_file()):
        return False
    return holds_only_an_adapter(fetch(path))


def peft_base_name(path: str) -> str | None:
    """Return the path or the hf:NAME of the model that the adapter names as its base."""
    theirs = read_object(fetch(path) / PEFT_CONFIG)
    name, revision = theirs.get("base_model_name_or_path"), theirs.get("revision")
    if not isinstance(name, str) or not name:
        return None
    if Path(name).exists() or Path(name).is_absolute():
        return name
    return f"hf:{name}@{revision}" if revision else f"hf:{name}"


def read_peft(path: str, base: Checkpoint) -> Checkpoint:
    """Return the adapter under our names, for a base that was imported from Hugging Face."""
    folder = fetch(path)
    theirs = read_object(folder / PEFT_CONFIG)
    try:
        rank, alpha, correction = _read_scale(theirs)
        if not (model_type := base.about.get("config", {}).get("huggingface_type")):
            raise InputError(f"its base must be a Hugging Face model, which {base.path} is not")
        weights, family = dict(_read_weights(path)), str2family[model_type]
        new_tokens = _take_tables(weights, base, family)
        tensors = _our_factors(weights, base, family, rank, correction)
        roles = [role for layer, role in _ROLES.items() if any(f".{layer}.lora_A" in name for name in tensors)]
        values: tuple[Any, ...] = (True, rank, alpha, theirs.get("lora_dropout") or 0.0, roles)
        config = ModelConfig(**base.about["config"] | dict(zip(ADAPTER_SETTINGS, values, strict=True)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    about: CheckpointAbout = {"config": config.to_dict()}
    if new_tokens:
        about["new_tokens"] = new_tokens
    if (folder / GENERATION_FILE).is_file():
        about["generation"] = read_generation(folder, None)["generation"]
        if stops := about["generation"].get("eos_token_id"):
            about["token_ids"] = base.about.get("token_ids", {}) | {"eos_token_id": stops}
    if has_tokenizer(folder):
        spec = read_huggingface(folder)
        about["tokenizer"] = str2tokenizer[spec.kind](spec, path).to_dict()
        about["tokenizer"]["stop_ids"] = spec.stop_ids or base.about.get("tokenizer", {}).get("stop_ids", [])
    return Checkpoint(Path(path), tensors, about)


def _read_scale(theirs: Mapping[str, Any]) -> tuple[int, int, float]:
    """Return the rank, our alpha, and the factor by which their scale exceeds alpha / rank."""
    unmet = unmet_keys(theirs, _KNOWN, _REQUIRED)
    if theirs.get("init_lora_weights") not in _KEEP_THE_BASE:
        unmet.append(spell("init_lora_weights", theirs["init_lora_weights"]))
    if unmet:
        raise InputError(f"{', '.join(unmet)} cannot be imported; {_ADVICE}")
    rank, alpha = theirs.get("r", 8), theirs.get("lora_alpha", 8)
    if type(rank) is not int or type(alpha) not in (int, float) or rank < 1 or not 0 < alpha < math.inf:
        raise InputError(f"{PEFT_CONFIG} needs a positive r and lora_alpha")
    whole_alpha = math.ceil(alpha)
    return rank, whole_alpha, alpha / whole_alpha * (math.sqrt(rank) if theirs.get("use_rslora") else 1)


def _read_weights(path: str) -> Mapping[str, Tensor]:
    for name in (PEFT_WEIGHTS, "adapter_model.bin"):
        if (file := fetch(path, [name]) / name).is_file():
            return read_tensors(file)
    raise InputError(f"lacks {PEFT_WEIGHTS}")


def _take_tables(theirs: dict[str, Tensor], base: Checkpoint, family: Family) -> list[list[int]]:
    """Remove the word tables that come with an adapter that adds tokens, and return those tokens."""
    names = [name for name in TABLES if name in base.tensors]
    links = family.links(ModelConfig(**base.about["config"]), names, f"{family.prefix}." if family.prefix else "")
    tables = {link.ours[0]: theirs.pop(PREFIX + link.theirs) for link in links if PREFIX + link.theirs in theirs}
    if (new_tokens := new_tokens_of(tables, base.tensors) if tables else []) is None:
        raise InputError(f"it has word tables of its own, which cannot be imported; {_ADVICE}")
    return new_tokens


def _our_factors(
    theirs: Mapping[str, Tensor], base: Checkpoint, family: Family, rank: int, correction: float
) -> dict[str, Tensor]:
    config = ModelConfig(**base.about["config"])
    links = {**_links(family, config, base.tensors, ""), **_links(family, config, base.tensors, f"{family.prefix}.")}
    modules = {name: found[1] if (found := _FACTOR.fullmatch(name)) else None for name in theirs}
    if strange := [name for name, module in modules.items() if module not in links]:
        raise InputError(f"only attention and feed-forward layers of the base can be adapted: {list_names(strange)}")
    tensors: dict[str, Tensor] = {}
    for module in dict.fromkeys(filter(None, modules.values())):
        down, up = (theirs.get(f"{PREFIX}{module}.lora_{factor}.weight") for factor in "AB")
        link = links[module]
        shapes = [base.tensors[name].shape for name in link.ours]
        wanted = (rank, shapes[0][1]), (sum(shape[0] for shape in shapes), rank)
        if down is None or up is None or (down.shape, up.shape) != wanted:
            raise InputError(f"its adapter of {module} does not fit {base.path}")
        ups = link.codec.read(_as_their_weight(up.float() * correction, family), config)
        for name, own in zip(link.ours, ups, strict=True):  # Layers that they have as one share the first factor.
            layer = name.removesuffix(".weight")
            tensors |= {f"{layer}.lora_A": down.float().clone(), f"{layer}.lora_B": own.contiguous()}
    if not tensors:
        raise InputError("holds no LoRA weights")
    return tensors


def peft_files(
    adapter: Checkpoint, whole: Mapping[str, Tensor], config: ModelConfig, family: Family, alpha: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return peft's weights and config for an adapter of the exported model with the tensors `whole`.

    Where they have several of our layers as one, the factors stand side by side, so the rank grows.
    """
    own = ModelConfig(**adapter.about["config"])
    prefix = f"{family.prefix}." if family.prefix and config.target else ""
    links = _links(family, config, whole, prefix)
    adapted = {
        module: [name for name in link.ours if _factor(adapter, name, "A") is not None]
        for module, link in links.items()
    }
    adapted = {module: names for module, names in adapted.items() if names}
    widening = max(map(len, adapted.values()))
    rank, tensors = own.lora_r * widening, dict[str, Tensor]()
    for module, names in adapted.items():
        link = links[module]
        down = torch.zeros(rank, whole[link.ours[0]].shape[1])
        ups = {name: torch.zeros(len(whole[name]), rank) for name in link.ours}
        for number, name in enumerate(names):
            ranks = slice(number * own.lora_r, (number + 1) * own.lora_r)
            scale = qk_scale(own) if f".{QUERY}." in name or f".{KEY}." in name else 1.0
            down[ranks], ups[name][:, ranks] = _factor(adapter, name, "A"), scale * _factor(adapter, name, "B")
        up = _as_their_weight(link.codec.write(list(ups.values()), config), family)
        tensors |= {f"{PREFIX}{module}.lora_A.weight": down, f"{PREFIX}{module}.lora_B.weight": up}
    if "new_tokens" in adapter.about:  # peft has whole tables for that.
        for link in family.links(config, [name for name in TABLES if name in whole], prefix):
            tensors[PREFIX + link.theirs] = link.codec.write([whole[name] for name in link.ours], config)
    settings = _REQUIRED | {
        "task_type": _task_type(config),
        "r": rank,
        "lora_alpha": alpha * widening,
        "lora_dropout": own.lora_dropout,
        "target_modules": list(adapted),
        "fan_in_fan_out": _stores_transposed(family),
    }
    return tensors, settings


def _factor(adapter: Checkpoint, weight: str, factor: str) -> Any:
    return adapter.tensors.get(f"{weight.removesuffix('.weight')}.lora_{factor}")


def _task_type(config: ModelConfig) -> str | None:
    if "lm" not in config.target:
        return None
    return "SEQ_2_SEQ_LM" if config.decoder else "CAUSAL_LM"


def _links(family: Family, config: ModelConfig, tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Link]:
    """Return the link of each layer that LoRA can adapt, by their name for its module."""
    layers = [layer.replace("self_attn", kind) for layer in _ROLES for kind in ("self_attn", "context_attn")]
    names = [name for name in tensors if name.endswith(tuple(f".{layer}.weight" for layer in layers))]
    return {link.theirs.removesuffix(".weight"): link for link in family.links(config, names, prefix)}


def _stores_transposed(family: Family) -> bool:
    return family.model_type == "gpt2"


def _as_their_weight(up: Tensor, family: Family) -> Tensor:
    """The codecs take a weight as the family stores it, but peft's second factor always has a row per output."""
    return up.T if _stores_transposed(family) else up
