"""One of our models as a Hugging Face folder."""

import dataclasses
import json
from pathlib import Path

import torch
from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface import dense
from tencentpretrain.checkpoint.huggingface.family import Family, Values
from tencentpretrain.checkpoint.huggingface.fitting import choose_family
from tencentpretrain.checkpoint.huggingface.generation import GENERATION_FILE, generation_config, token_ids
from tencentpretrain.checkpoint.huggingface.preprocessing import PREPROCESSOR_FILE, preprocessor_config
from tencentpretrain.checkpoint.huggingface.sentence import SENTENCE_FILES, scoring_config, sentence_files
from tencentpretrain.checkpoint.huggingface.standardize import standardize
from tencentpretrain.checkpoint.keys import POOLER, TIED_OUTPUTS, list_names, word_table
from tencentpretrain.checkpoint.torch_file import write_safetensors
from tencentpretrain.checkpoint.weights import Checkpoint
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import discard, write_atomically
from tencentpretrain.files.hub import PEFT_CONFIG, PEFT_WEIGHTS
from tencentpretrain.files.json_text import read_object, read_optional_object
from tencentpretrain.model import Model
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.export import TOKENIZER_FILES, tokenizer_files
from tencentpretrain.version import __version__

_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
MARK = "tencentpretrain_version"
_OUR_FILES = (
    *("config.json", "model.safetensors", GENERATION_FILE, PREPROCESSOR_FILE),
    *(
        f"{dense.folder_of(at)}/{file}"
        for at in range(dense.MOST_MODULES)
        for file in ("config.json", "model.safetensors")
    ),
    *(PEFT_CONFIG, PEFT_WEIGHTS, *TOKENIZER_FILES, *SENTENCE_FILES),
)
_MODEL_FILES = (*_OUR_FILES, "*.index.json", "*_tokens*.json", "chat_template.jinja")


def write_model(folder: Path, model: Model, tokenizer: Tokenizer | None, checkpoint: Checkpoint, dtype: str) -> str:
    """Write the model in `dtype` and its tokenizer into `folder`, and return the name of transformers' class for it."""
    config, tensors = standardize(model)
    family = choose_family(config)
    tensors = _pooler(family, config, checkpoint) | tensors
    table = word_table(tensors)
    outputs = tensors.keys() & TIED_OUTPUTS
    tied = {name for name in outputs if table is not None and torch.equal(tensors[name], table)}
    config = dataclasses.replace(config, tie_weights=tied == outputs and config.encoder != "dual")
    their_config: Values = {"tie_word_embeddings": config.tie_weights, "dtype": _DTYPE_NAMES[dtype], MARK: __version__}
    their_config |= family.write_config(config)
    stored = list(tensors)
    if config.tie_weights and their_config["tie_word_embeddings"]:
        stored = [name for name in tensors if name not in tied]
    prefix = f"{family.prefix}." if family.prefix and config.target else ""
    theirs = {
        link.theirs: link.codec.write([tensors[name] for name in link.ours], config)
        for link in family.links(config, stored, prefix)
    }
    heads = (head for target, head in family.heads.items() if target in config.target)
    architecture = family.name + next((head.architecture for head in heads), "Model")
    (architecture,) = their_config.get("architectures", [architecture])  # A family may know better.
    their_config |= {"architectures": [architecture], **_labels(config, checkpoint.about)}
    ids = token_ids(config, tokenizer, checkpoint.about)
    if config.encoder == "dual" and ids.get("eos_token_id") == 2:
        raise InputError(
            "their CLIP takes an end token of id 2 to mean the largest id, so this vocabulary cannot serve"
        )
    if config.input_kind == "speech":
        ids["pad_token_id"] = 1  # Their positions are numbered from it.
    their_config.get("text_config", their_config).update(ids)
    files = text_files(config, tokenizer, checkpoint.about, family, ids)
    if preprocessing := preprocessor_config(config):
        files[PREPROCESSOR_FILE] = json.dumps(preprocessing, indent=2)
    weights = {"model.safetensors": _rounded(theirs, dtype)}
    if (sentence := checkpoint.about.get("sentence")) and config.has_only_language_heads:
        files |= sentence_files(sentence, config.require("hidden_size"))
        for number, (module, own) in enumerate(dense.their_modules(sentence, checkpoint.tensors)):
            files[f"{dense.folder_of(number)}/config.json"] = json.dumps(module, indent=2)
            weights[f"{dense.folder_of(number)}/model.safetensors"] = _rounded(own, dtype)
    write_folder(folder, weights, files, "config.json", their_config)
    return architecture


def text_files(
    config: ModelConfig, tokenizer: Tokenizer | None, about: CheckpointAbout, family: Family, ids: Values
) -> dict[str, str | bytes]:
    """Return the files of the tokenizer and, for a model that writes, its generation config with these token `ids`."""
    # An imported model's own tokenizer.json goes back as it came.
    keeps_framing = "token_ids" in about and tokenizer is not None and tokenizer.spec.huggingface is not None
    is_prompted = config.target == ("lm",) and not config.decoder and not keeps_framing
    files = tokenizer_files(tokenizer, is_prompted, config, {"model_type": family.model_type}) if tokenizer else {}
    if "lm" in config.target:
        files[GENERATION_FILE] = json.dumps(generation_config(ids, about), indent=2)
    return files


def write_folder(
    folder: Path, weights: dict[str, dict[str, Tensor]], files: dict[str, str | bytes], config_name: str, config: Values
) -> None:
    """Replace an earlier export by these files. The config comes last, since it is what makes the folder a model."""
    _clear_earlier_export(folder)
    for name, tensors in weights.items():
        write_safetensors(folder / name, tensors)
    for name, text in (files | {config_name: json.dumps(config, indent=2, ensure_ascii=False)}).items():
        with write_atomically(folder / name) as file:
            file.write(text if isinstance(text, bytes) else f"{text}\n".encode())


def check_range(name: str, tensor: Tensor, dtype: str) -> None:
    """Refuse a weight that would become infinite in `dtype`."""
    if dtype == "fp16" and (tensor.half().isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has a value too large for fp16; use --dtype bf16 or fp32")


def _rounded(tensors: dict[str, Tensor], dtype: str) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        check_range(name, tensor, dtype)
    return {name: tensor.to(getattr(torch, _DTYPE_NAMES[dtype])) for name, tensor in tensors.items()}


def _clear_earlier_export(folder: Path) -> None:
    """Delete an earlier export, and refuse another model's files, which would be read together with ours."""
    for name in _OUR_FILES:
        ledger.note(folder / name, "output")
    present = {str(path.relative_to(folder)) for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    config = folder / "config.json"
    with ledger.own_files():
        is_ours = present <= set(_OUR_FILES) and (not config.exists() or MARK in read_object(config))
        if "peft_version" in read_optional_object(folder / PEFT_CONFIG):
            is_ours = False
    if not is_ours or any((folder / name).is_symlink() for name in present):
        raise InputError(f"{folder} holds files of another model ({list_names(sorted(present))}); name a new folder")
    for name in _OUR_FILES:
        discard(folder / name)


def _pooler(family: Family, config: ModelConfig, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the pooler that AutoModel expects; a model that never had one gets the identity."""
    if not family.has_spare_pooler(config):
        return {}
    width = config.require("hidden_size")
    plain = {f"{POOLER}.weight": torch.eye(width), f"{POOLER}.bias": torch.zeros(width)}
    return {name: checkpoint.tensors.get(name, tensor).float() for name, tensor in plain.items()}


def _labels(config: ModelConfig, about: CheckpointAbout) -> Values:
    if not {"classifier", "ner"} & set(config.target):
        return {}
    names = about.get("labels") or list(map(str, range(config.require("labels_num"))))
    numbers = {name: number for number, name in enumerate(names)}
    labels = {"id2label": dict(enumerate(names)), "label2id": numbers, "problem_type": about.get("problem_type")}
    is_scorer = len(names) == 1 and about.get("problem_type", "regression") == "regression"
    return labels | scoring_config(about) if is_scorer else labels
