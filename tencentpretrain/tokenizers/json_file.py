"""Read a tokenizer.json by itself, without transformers."""

import re
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_optional_object
from tencentpretrain.files.text import TextFile
from tencentpretrain.tokenizers.base import TokenizerSpec

# One of its keys comes first, and its value is no number, as it would be in a vocab.json.
_OPENING = re.compile(
    r'\s*\{\s*"(version|truncation|padding|added_tokens|normalizer|pre_tokenizer|post_processor|decoder|model)"\s*:\s*["n\[{]'
)
_KEPT_FOR_EXPORT = ("chat_template", "model_max_length", "padding_side")
_USUAL_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>", "<|mask|>"),
    "bos_token": ("[CLS]", "<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos_token": ("[SEP]", "</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
}


def is_tokenizer_json(path: str, encoding: str | None = None) -> bool:
    """Tell a tokenizer.json by its content, whatever its name."""
    return Path(path).is_file() and bool(_OPENING.match(TextFile(path, encoding).text()))


def read_tokenizer_json(path: str, encoding: str | None = None) -> TokenizerSpec:
    """Return the spec of a tokenizer.json. A tokenizer_config.json beside it may name the special tokens."""
    import tokenizers

    content = TextFile(path, encoding).text()
    try:
        backend = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{path}: is not a usable tokenizer.json: {str(error)[:200]}") from error
    if not backend.get_vocab_size():
        raise InputError(f"{path}: the vocabulary is empty")
    backend.no_truncation()
    backend.no_padding()
    config = read_optional_object(Path(path).with_name("tokenizer_config.json"))
    named = _evident_tokens(backend) | _configured_tokens(backend, config)
    return TokenizerSpec(
        "hfpretrained",
        huggingface=backend.to_str(),
        special_tokens=_roles_of(named),
        huggingface_config=named | {key: config[key] for key in _KEPT_FOR_EXPORT if config.get(key)},
    )


def _evident_tokens(backend: Any) -> dict[str, str]:
    """Name the special tokens by where the file puts them, and else by their spelling."""
    named = {}
    for key, spellings in _USUAL_SPELLINGS.items():
        if found := [token for token in spellings if backend.token_to_id(token) is not None]:
            named[key] = found[0]
    if unknown := getattr(backend.model, "unk_token", None):
        named["unk_token"] = unknown
    framed = backend.encode("a")
    for key, at in (("bos_token", 0), ("eos_token", -1)):
        if framed.ids and framed.sequence_ids[at] is None:
            named[key] = backend.id_to_token(framed.ids[at])
    return named


def _configured_tokens(backend: Any, config: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens that the config names and the vocabulary has: the config may be another's."""
    named = {}
    for key in (*_USUAL_SPELLINGS, "cls_token", "sep_token"):
        token = config.get(key)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            named[key] = token
    return named


def _roles_of(named: dict[str, str]) -> dict[str, str]:
    stand_ins = {"cls": ("cls", "bos", "pad"), "sep": ("sep", "eos")}
    roles = {}
    for role in ("pad", "unk", "cls", "sep", "mask"):
        if found := [named[key] for own in stand_ins.get(role, [role]) if (key := f"{own}_token") in named]:
            roles[role] = found[0]
    return roles
