"""What a sentence-transformers folder adds to a model: how a text becomes one vector."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import parse_json, read_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

DENSE = "linear"  # Their name for a layer after the pooling.
DENSE_WEIGHTS = "2_Dense/model.safetensors"
SENTENCE_FILES: tuple[str, ...] = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
SENTENCE_FILES += ("config_sentence_transformers.json", "2_Dense/config.json")
_MODES = {"first": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "last": "lasttoken"}
_SHORT_MODES = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}


def read_sentence_modules(folder: Path) -> dict[str, Any] | None:
    """The settings of extract_features.py that give the model's sentence vectors; none if no settings can."""
    path = folder / "modules.json"
    if not path.is_file():
        return None
    try:
        modules = parse_json(TextFile(path).text(), path)
        paths = {module["type"].rpartition(".")[2]: Path(module["path"]).name for module in modules}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: must list modules, each with a type and a path") from error
    pooling = read_object(folder / paths["Pooling"] / "config.json") if "Pooling" in paths else {}
    modes = [
        key.removeprefix("pooling_mode_") for key, value in pooling.items() if key.startswith("pooling_mode_") and value
    ]
    ours = next(
        (own for own, mode in _MODES.items() if [mode] == modes), _SHORT_MODES.get(str(pooling.get("pooling_mode")))
    )
    if ours is None or paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        logger.warning("%s: only the transformer is imported; its pooling or its other modules cannot be", path)
        return {}
    limits = read_object(file) if (file := folder / "sentence_bert_config.json").is_file() else {}
    length = {"seq_length": limits["max_seq_length"]} if limits.get("max_seq_length") else {}
    return {"pooling": ours, "normalize": "Normalize" in paths} | length


def sentence_files(sentence: Mapping[str, Any], width: int, projected: int) -> dict[str, str]:
    """`projected` is the width of a dense layer after the pooling, or 0."""
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(projected), *["Normalize"] * sentence["normalize"]]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" * bool(number),
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    modes = {f"pooling_mode_{mode}": own == sentence["pooling"] for own, mode in _MODES.items()}
    limits = {"max_seq_length": sentence.get("seq_length"), "do_lower_case": False}
    similarity = {"similarity_fn_name": sentence.get("similarity", "cosine")}
    dense = {"in_features": width, "out_features": projected, "activation_function": "torch.nn.modules.linear.Identity"}
    contents = modules, {"word_embedding_dimension": width, **modes}, limits, similarity, *[dense] * bool(projected)
    return {name: json.dumps(content, indent=2) for name, content in zip(SENTENCE_FILES, contents, strict=False)}
