"""A Hugging Face model as one of our checkpoints."""

import glob
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface import dense
from tencentpretrain.checkpoint.huggingface.families import str2family
from tencentpretrain.checkpoint.huggingface.family import Family, Link, Rule, Values
from tencentpretrain.checkpoint.huggingface.generation import read_generation
from tencentpretrain.checkpoint.huggingface.preprocessing import read_frame, read_preprocessing
from tencentpretrain.checkpoint.huggingface.sentence import dense_folders, read_sentence_modules
from tencentpretrain.checkpoint.keys import POOLER, TIED_OUTPUTS, WORDS, list_names, stored_tensors, word_table
from tencentpretrain.checkpoint.torch_file import read_tensors, shard_paths
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.hub import fetch, holds_only_an_adapter
from tencentpretrain.files.json_text import read_object
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import str2tokenizer
from tencentpretrain.tokenizers.huggingface import has_tokenizer, read_huggingface

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

_TASKS = ("classifier", "ner", "cmrc")
_QUESTION_WINDOW = 384  # What readers of SQuAD are trained and run with.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Buffers, a table that old T5 files hold and never use, and the vector of masked patches.
_NOT_WEIGHTS = re.compile(
    r"(position_ids|token_type_ids|inv_freq|embed_positions\.weights|attn\.(masked_)?bias|coder\.version"
    r"|EncDecAttention\.relative_attention_bias\.weight|embeddings\.mask_token)$"
)


def read_model(name: str | Path) -> tuple[Tensors, CheckpointAbout]:
    """Return a model's tensors under our names, and what one of our checkpoints would say about itself."""
    folder = fetch(name)
    if holds_only_an_adapter(folder):
        raise InputError(f"{name}: is a peft adapter, and this needs a whole model; merge_lora makes one of it")
    raw = read_object(folder / "config.json")
    try:
        family = str2family[str(raw.get("model_type"))]
        their_config = parse_config(family, raw)
        values = family.read_config(their_config)
        frame = read_frame(folder) if family.takes_any_size else {}
        values |= read_preprocessing(folder, values | frame)
        theirs = _read_weights(name, raw.get("transformers_weights"))
        prefix = f"{family.prefix}."
        if not any(key.startswith(prefix) for key in theirs):
            prefix = ""
        may_tie = getattr(their_config, "tie_word_embeddings", False)
        targets = _find_heads(family, raw, theirs, prefix)
        if "lm" in targets and not _has_lm_head(family, raw, values, theirs, may_tie):
            targets = ()
        labels = []
        if "classifier" in targets or "ner" in targets:
            labels = [label for _, label in sorted(their_config.id2label.items())]
        config = ModelConfig(**values, target=targets, labels_num=len(labels) or None)
        tensors, is_tied = _convert(family, config, theirs, prefix, may_tie)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    about: CheckpointAbout = {"config": config.to_dict() | {"tie_weights": is_tied}}
    if set(targets) & set(_TASKS):
        about["task"] = targets[0]
    if labels:
        about |= {"labels": labels, "settings": {"seq_length": config.max_seq_length}}
    if their_config.problem_type in ("regression", "multi_label_classification"):
        about["problem_type"] = their_config.problem_type
    if config.encoder == "dual":
        about["settings"] = {"seq_length": config.side(0).max_seq_length}
    if "cmrc" in targets:
        about["settings"] = {"seq_length": min(config.max_seq_length, _QUESTION_WINDOW)}
    if has_tokenizer(folder):
        spec = read_huggingface(folder)
        tokenizer = str2tokenizer[spec.kind](spec, str(name))
        try:
            family.check_tokenizer(their_config, config, tokenizer)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        about["tokenizer"] = tokenizer.to_dict()
    about |= read_sentence_modules(folder, about, their_config) | read_generation(folder, their_config)
    if frame:  # The stored positions stay whole, so that they are resized only once.
        about["settings"] = about.get("settings", {}) | frame
    if sizes := about.get("sentence", {}).get("dense_sizes"):
        tensors |= dense.read_weights(name, dense_folders(folder), [config.hidden_size, *sizes])
    return tensors, about


def parse_config(family: Family, raw: Mapping[str, Any]) -> Any:
    """Parse a config with transformers' class, for its defaults and older spellings. Code that it names never runs."""
    transformers = import_extra("transformers", "transformers", "a Hugging Face model")
    for key, kind in (("quantization_config", "quantized models"), ("auto_map", "models with code of their own")):
        if key in raw:
            raise InputError(f"config.json has {key}, but {kind} cannot be imported")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Export tries every family, and most would have complaints.
    try:
        return getattr(transformers, f"{family.name}Config").from_dict(dict(raw))
    except Exception as error:  # Its validators raise their own kinds.
        raise InputError(f"config.json is not valid: {' '.join(str(error).split())[:200]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _read_weights(name: str | Path, stated_file: object) -> Tensors:
    """Read the file that the config states, or else the first of the usual ones."""
    files: tuple[str, ...] = _WEIGHT_FILES
    if stated_file is not None:
        if not isinstance(stated_file, str) or Path(stated_file).name != stated_file:
            raise InputError("transformers_weights must name a file in the model's folder")
        files = (stated_file,)
    for file in files:
        paths = [fetch(name, [glob.escape(file)]) / file]
        if not paths[0].is_file():
            continue
        if file.endswith(".index.json"):
            shards = [path.name for path in shard_paths(paths[0])]
            folder = fetch(name, list(map(glob.escape, shards)))
            paths = [folder / shard for shard in shards]
        stored = {key: tensor for path in paths for key, tensor in read_tensors(path).items()}
        return {re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key)): stored[key] for key in stored}
    if stated_file is not None:
        raise InputError(f"lacks {stated_file}, which transformers_weights names")
    raise InputError("holds neither model.safetensors nor pytorch_model.bin")


def _find_heads(family: Family, raw: Mapping[str, Any], theirs: Tensors, prefix: str) -> tuple[str, ...]:
    """Return the model's targets. Task heads share their names, so the config tells those; the weights tell others."""

    def is_stored(rule: Rule) -> bool:
        stem = rule.theirs.replace("^", prefix)
        return stem in theirs or f"{stem}.weight" in theirs

    architecture = str(raw.get("architectures"))
    for target, head in family.heads.items():
        if target in _TASKS and head.architecture in architecture:
            return (target,)
    # A language model's head may be nothing but the word table.
    found = [target for target, head in family.heads.items() if target == "lm" or all(map(is_stored, head.rules[:2]))]
    return tuple(target for target in ("mlm", "sp", "lm", "clr") if target in found)


def _has_lm_head(family: Family, raw: Mapping[str, Any], values: Values, theirs: Tensors, may_tie: bool) -> bool:
    """Say whether a model of a generating family has an output layer, or is of a class that must have one."""
    if family.structure.get("decoder") and not values["decoder"]:
        return False
    return may_tie or "lm_head.weight" in theirs or family.heads["lm"].architecture in str(raw.get("architectures"))


def _convert(family: Family, config: ModelConfig, theirs: Tensors, prefix: str, may_tie: bool) -> tuple[Tensors, bool]:
    with torch.device("meta"):
        wanted = stored_tensors(build_model(config, initialize=False))
    names = list(wanted)
    if family.has_spare_pooler(config):
        names += [f"{POOLER}.weight", f"{POOLER}.bias"]
    all_links = list(family.links(config, names, prefix))
    theirs = _with_implied(theirs, config, all_links)
    tensors: Tensors = {}
    for link in (link for link in reversed(all_links) if link.theirs in theirs):  # The first rule for a tensor wins.
        try:
            tensors |= zip(link.ours, link.codec.read(theirs[link.theirs], config), strict=True)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"{link.theirs} is {[*theirs[link.theirs].shape]}, at odds with config.json") from error
    if may_tie:
        tensors = _with_word_table(tensors, wanted)
    table, is_tied = word_table(tensors), may_tie and config.encoder != "dual"
    if config.decoder and table is not None:
        if not torch.equal(tensors.get(f"tgt_{WORDS}.weight", table), table):
            raise InputError(
                "its encoder and decoder have different word tables (tie_word_embeddings), which cannot be imported"
            )
        tensors[f"tgt_{WORDS}.weight"] = table
    if table is not None and may_tie:
        for output in wanted.keys() & TIED_OUTPUTS:
            is_tied = torch.equal(tensors.get(output, table), table)
            if is_tied:
                tensors[output] = table
    missing = [link.theirs for link in all_links if link.ours[0] in wanted and link.ours[0] not in tensors]
    if missing:
        raise InputError(f"lacks weights that config.json calls for: {list_names(missing)}")
    for link in all_links:
        if link.ours[0] in wanted and tensors[link.ours[0]].shape != wanted[link.ours[0]].shape:
            raise InputError(f"the shape of {link.theirs} is at odds with config.json")
    used = {link.theirs for link in all_links}
    spare = [key for key in theirs if key not in used and not _NOT_WEIGHTS.search(key)]
    layers = [key for key in spare if re.search(r"\.\d+\.", key)]
    if not config.decoder:  # An encoder may come in the file of a whole T5.
        layers = [key for key in layers if not key.startswith("decoder.")]
    if layers:
        raise InputError(f"has weights that config.json does not call for: {list_names(layers)}")
    if spare:
        logger.info("A head of the Hugging Face model is left out: %s", list_names(spare))
    return tensors, is_tied


def _with_word_table(tensors: Tensors, wanted: Tensors) -> Tensors:
    """Find the word table of a tied model, whose file may hold it under any one of its names."""
    own = [name for name in (f"{WORDS}.weight", f"tgt_{WORDS}.weight") if name in wanted]
    stored = [name for name in (*own, *sorted(TIED_OUTPUTS)) if name in tensors]
    return {own[0]: tensors[stored[0]]} | tensors if own and stored else tensors


def _with_implied(theirs: Tensors, config: ModelConfig, all_links: list[Link]) -> Tensors:
    """Add what transformers computes, and so may leave out of a file."""
    implied = {}
    for link in all_links:
        if link.theirs == "final_logits_bias":
            implied[link.theirs] = torch.zeros(1, config.require("vocab_size"))
        elif link.theirs.endswith("embed_positions.weight") and config.huggingface_type == "pegasus":
            width = config.require("hidden_size")
            exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
            angles = torch.arange(config.max_seq_length)[:, None] / 10000**exponents
            implied[link.theirs] = torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width].float()
    return implied | theirs
