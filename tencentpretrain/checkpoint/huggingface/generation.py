"""The token ids and decoding defaults that a Hugging Face model states, which an export gives back."""

from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface.family import Values
from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import import_extra
from tencentpretrain.files.json_text import read_object
from tencentpretrain.tokenizers import Tokenizer

GENERATION_FILE = "generation_config.json"
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
_OF_THE_FILE = ("transformers_version", "_from_model_config", "_commit_hash")


def read_generation(folder: Path, their_config: Any) -> CheckpointAbout:
    """Return the ids in the model's config and, if it has any, the defaults of its `generate`."""
    about: CheckpointAbout = {
        "token_ids": {key: getattr(their_config, key) for key in _TOKEN_IDS if hasattr(their_config, key)}
    }
    if (folder / GENERATION_FILE).is_file():
        stated = read_object(folder / GENERATION_FILE)
    else:  # Older models keep them in their config.
        known = import_extra("transformers", "transformers", "a Hugging Face model").GenerationConfig().to_dict()
        raw = read_object(folder / "config.json")
        stated = {key: value for key, value in raw.items() if key in known and value is not None}
        if stated.keys() <= {*_TOKEN_IDS, *_OF_THE_FILE, "use_cache"}:
            return about
    return about | {"generation": {key: value for key, value in stated.items() if key not in _OF_THE_FILE}}


def token_ids(config: ModelConfig, tokenizer: Tokenizer | None, about: CheckpointAbout) -> Values:
    """Return the ids for an export's config: the tokenizer's, and those that the imported model stated."""
    stated = about.get("token_ids", {})
    if tokenizer is None:
        start = {"decoder_start_token_id": config.pad_id} if config.decoder else {}
        return start | {key: value for key, value in stated.items() if value is not None or key not in start}
    first, last = tokenizer.find_special("cls"), tokenizer.find_special("sep")
    stops = tokenizer.spec.stop_ids
    ids: Values = {"pad_token_id": tokenizer.find_special("pad"), "bos_token_id": first}
    ids["eos_token_id"] = stops if len(stops) > 1 else next(iter(stops), last)
    if config.decoder:
        start_ids = tokenizer.spec.decoder_start or tokenizer.decoder_opening
        ids |= dict(zip(("decoder_start_token_id", "forced_bos_token_id"), start_ids, strict=False))
        ids["forced_eos_token_id"] = None
    # Other heads find a text's end, or its positions, by the PAD that the tokenizer really pads with.
    for key, value in stated.items():
        if value is not None and (config.target == ("lm",) or ids.get(key) is None):
            ids[key] = value
    return ids


def generation_config(ids: Values, about: CheckpointAbout) -> Values:
    """Return the content of generation_config.json: the imported model's, or else the ids of the export's config."""
    return about.get("generation") or {key: value for key, value in ids.items() if value is not None}
