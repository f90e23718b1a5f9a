"""What a sentence-transformers folder adds to a model: how a text becomes one vector."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import parse_json, read_object, read_optional_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

DENSE = "linear"  # Their name for a layer after the pooling.
DENSE_WEIGHTS = "2_Dense/model.safetensors"
SENTENCE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "2_Dense/config.json",
)
_MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}
_SHORT_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}


def read_sentence_modules(folder: Path) -> dict[str, Any] | None:
    """Return the settings of extract_features.py that give the model's sentence vectors.

    They are empty if no settings can, and None if the folder is not one of sentence-transformers.
    """
    path = folder / "modules.json"
    if not path.is_file():
        return None
    try:
        modules = parse_json(TextFile(path).text(), path)
        paths = {module["type"].rpartition(".")[2]: Path(module["path"]).name for module in modules}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: must list modules, each with a type and a path") from error
    ours = _read_pooling(folder / paths["Pooling"] / "config.json") if "Pooling" in paths else None
    if ours is None or paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        logger.warning("%s: only the transformer is imported; its pooling or its other modules cannot be", path)
        return {}
    settings = {"pooling": ours, "normalize": "Normalize" in paths}
    if length := read_optional_object(folder / "sentence_bert_config.json").get("max_seq_length"):
        settings["seq_length"] = length
    return settings


def _read_pooling(path: Path) -> str | None:
    pooling = read_object(path)
    chosen = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    for ours, mode in _MODES.items():
        if chosen == [f"pooling_mode_{mode}"]:
            return ours
    return _SHORT_MODES.get(str(pooling.get("pooling_mode")))


def sentence_files(sentence: Mapping[str, Any], width: int, projected: int) -> dict[str, str]:
    """Return the text of each file by name. `projected` is the width of a dense layer after the pooling, or 0."""
    kinds = ["Transformer", "Pooling"]
    if projected:
        kinds.append("Dense")
    if sentence["normalize"]:
        kinds.append("Normalize")
    modules = []
    for at, kind in enumerate(kinds):
        path = f"{at}_{kind}" if at else ""
        modules.append({"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"})
    modes = {f"pooling_mode_{mode}": own == sentence["pooling"] for own, mode in _MODES.items()}
    limits = {"max_seq_length": sentence.get("seq_length"), "do_lower_case": False}
    similarity = {"similarity_fn_name": sentence.get("similarity", "cosine")}
    dense = {"in_features": width, "out_features": projected, "activation_function": "torch.nn.modules.linear.Identity"}
    contents = [modules, {"word_embedding_dimension": width, **modes}, limits, similarity]
    if projected:
        contents.append(dense)
    return {name: json.dumps(content, indent=2) for name, content in zip(SENTENCE_FILES, contents, strict=False)}
