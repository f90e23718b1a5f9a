"""What a sentence-transformers folder adds to a model: how a text becomes one vector."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface import dense
from tencentpretrain.checkpoint.huggingface.unmet import spell, unmet_keys
from tencentpretrain.data.sentences import SIDES
from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import parse_json, read_object, read_optional_object
from tencentpretrain.files.text import TextFile
from tencentpretrain.tokenizers.huggingface import read_sentence_config

logger = logging.getLogger(__name__)

SENTENCE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_MODEL_FILE = "config_sentence_transformers.json"
_NO_LIMIT = 10**9  # A tokenizer without a limit states 1e30.

_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}

# These keys are honoured, or change no vector. The tokenizer takes do_lower_case.
_POOLING_KEYS = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
_MODEL_KEYS = ("prompts", "default_prompt_name", "similarity_fn_name", "__version__")
_TRANSFORMER_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs", "backend")
_TRANSFORMER_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}


def read_sentence_modules(folder: Path, about: CheckpointAbout, their_config: Any) -> CheckpointAbout:
    """Return what the folder says of how texts are read and become vectors, for the model that `about` describes.

    A model whose vectors we cannot give is still imported, since it can be trained; its fault is recorded.
    """
    transformer, model = read_sentence_config(folder), read_optional_object(folder / _MODEL_FILE)
    length = _longest_text(folder, transformer, about, their_config)
    if "labels" in about:  # Such as a cross-encoder, which has a head and no vectors.
        scoring = _read_scoring(folder, model, their_config, len(about["labels"]))
        return scoring | {"settings": {"seq_length": length}} if length else scoring
    if not (folder / "modules.json").is_file():
        return {}
    paths, faults = _read_modules(folder / "modules.json")
    pooling = read_object(folder / paths["Pooling"] / "config.json") if "Pooling" in paths else {}
    normalizing = read_optional_object(folder / paths["Normalize"] / "config.json") if paths.get("Normalize") else {}
    modes = _pooling_modes(pooling)
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        faults.append(spell("pooling_mode", modes))
    faults += unmet_keys(transformer, _TRANSFORMER_KEYS, _TRANSFORMER_VALUES)
    faults += unmet_keys(model, _MODEL_KEYS, {"model_type": "SentenceTransformer"})
    faults += unmet_keys(pooling, {*_POOLING_KEYS, *_OLD_MODES}, {})
    faults += unmet_keys(normalizing, (), dense.VECTOR_NAMES)
    layers, unmet = dense.read_configs([folder / name for name in dense_folders(folder)])
    faults += unmet
    if faults:
        fault = ", ".join(faults)
        logger.warning("%s: only the transformer is imported, and not its sentence vectors: it has %s", folder, fault)
        return {"lacks_sentence_modules": True, "sentence_fault": fault}
    sentence = {"pooling": _POOLINGS[modes[0]], "normalize": "Normalize" in paths, **layers}
    if length:
        sentence["seq_length"] = length
    if similarity := model.get("similarity_fn_name"):
        sentence["similarity"] = similarity
    if not pooling.get("include_prompt", True):
        sentence["include_prompt"] = False
    return {"sentence": sentence | _read_prompts(model, folder / _MODEL_FILE)}


def _read_scoring(folder: Path, model: Mapping[str, Any], theirs: Any, labels_num: int) -> CheckpointAbout:
    """Return what a cross-encoder does to its score, which it has stated in three places over time."""
    if (model.get("prompts") or {}).get(model.get("default_prompt_name")):
        raise InputError(f"{folder / _MODEL_FILE}: the default_prompt_name of a classifier cannot be imported")
    activation = (
        model.get("activation_fn")
        or getattr(theirs, "sentence_transformers", {}).get("activation_fn")
        or getattr(theirs, "sbert_ce_default_activation_function", None)
    )
    kind = str(activation or "Identity").rpartition(".")[2]
    if labels_num > 1 or kind == "Identity":  # Several classes give their logits and probabilities, as ever.
        return {}
    if kind != "Sigmoid":
        raise InputError(f"{folder}: {spell('activation_fn', activation)} cannot be imported")
    return {"has_sigmoid": True}


def scoring_config(about: CheckpointAbout) -> dict[str, Any]:
    """Return the key of config.json that makes sentence-transformers' CrossEncoder give our scores."""
    activation = "activation.Sigmoid" if about.get("has_sigmoid") else "linear.Identity"
    return {"sentence_transformers": {"activation_fn": f"torch.nn.modules.{activation}"}}


def _read_modules(path: Path) -> tuple[dict[str, str], list[str]]:
    """Return the folder of each module by its class, and what is wrong with the list."""
    try:
        modules = parse_json(TextFile(path).text(), path)
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        paths = {kind: Path(module["path"]).name for kind, module in zip(kinds, modules, strict=True)}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: must list modules, each with a type and a path") from error
    faults = [module["type"] for module in modules if not module["type"].startswith("sentence_transformers.")]
    plain = ["Transformer", "Pooling", *["Dense"] * min(kinds.count("Dense"), dense.MOST_MODULES)]
    if kinds not in (plain, [*plain, "Normalize"]):
        faults.append(f"the modules {' + '.join(kinds)}")
    return paths, faults


def dense_folders(folder: Path) -> list[str]:
    """Name the folders of the Dense modules, once `_read_modules` has checked their list."""
    modules = parse_json(TextFile(folder / "modules.json").text(), folder / "modules.json")
    return [Path(module["path"]).name for module in modules if module["type"].endswith(".Dense")]


def _pooling_modes(pooling: Mapping[str, Any]) -> list[str]:
    modes = pooling.get("pooling_mode") or [mode for key, mode in _OLD_MODES.items() if pooling.get(key)] or "mean"
    return list(map(str, modes)) if isinstance(modes, list) else [str(modes)]


def _longest_text(folder: Path, transformer: Mapping[str, Any], about: CheckpointAbout, theirs: Any) -> int | None:
    """Older folders state max_seq_length; in newer ones it is the tokenizer's limit, within the model's."""
    if stated := transformer.get("max_seq_length"):
        limits = [stated]
    else:
        tokenizer = about.get("tokenizer", {}).get("huggingface_config", {})
        limits = [tokenizer.get("model_max_length"), getattr(theirs, "max_position_embeddings", None)]
    if "pos" in about["config"]["embedding"]:
        limits.append(about["config"]["max_seq_length"])
    if not all(isinstance(limit, int | float | None) for limit in limits):
        raise InputError(f"{folder}: its max_seq_length or model_max_length is no number")
    return min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)


def _read_prompts(model: Mapping[str, Any], path: Path) -> dict[str, Any]:
    prompts, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise InputError(f"{path}: prompts must give a text for each name")
    if default not in (None, *SIDES, *prompts):
        raise InputError(f"{path}: {spell('default_prompt_name', default)} is none of its prompts")
    if not any(prompts.values()):
        return {}
    return {"prompts": {name: text or "" for name, text in prompts.items()}, "default_prompt_name": default}


def sentence_files(sentence: Mapping[str, Any], width: int) -> dict[str, str]:
    """Return the text of each file by name, but for those of Dense modules."""
    kinds = ["Transformer", "Pooling", *("Dense" for _ in sentence.get("dense_sizes", ()))]
    if sentence["normalize"]:
        kinds.append("Normalize")
    modules = []
    for at, kind in enumerate(kinds):
        path = f"{at}_{kind}" if at else ""
        modules.append({"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"})
    modes = {key: _POOLINGS[mode] == sentence["pooling"] for key, mode in _OLD_MODES.items() if mode in _POOLINGS}
    if not sentence.get("include_prompt", True):
        modes["include_prompt"] = False
    limits = {"max_seq_length": sentence.get("seq_length"), "do_lower_case": False}
    model = {"similarity_fn_name": sentence.get("similarity", "cosine")}
    model |= {key: sentence[key] for key in ("prompts", "default_prompt_name") if key in sentence}
    contents = [modules, {"word_embedding_dimension": width, **modes}, limits, model]
    return {name: json.dumps(content, indent=2) for name, content in zip(SENTENCE_FILES, contents, strict=True)}
