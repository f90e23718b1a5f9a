"""Read a tokenizer.json by itself, without transformers."""

import logging
import re
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_optional_object
from tencentpretrain.files.text import TextFile
from tencentpretrain.tokenizers.base import BERT_SPECIALS, PROBE, TokenizerSpec
from tencentpretrain.tokenizers.huggingface import probe_text, roles_of

logger = logging.getLogger(__name__)

# One of its keys comes first, and its value is no number, as it would be in a vocab.json.
_OPENING = re.compile(
    r'\s*\{\s*"(version|truncation|padding|added_tokens|normalizer|pre_tokenizer|post_processor|decoder|model)"\s*:\s*["n\[{]'
)
_KEPT_FOR_EXPORT = ("chat_template", "model_max_length", "padding_side")
_USUAL_NAMES = {  # The likeliest first.
    "pad_token": ("pad", "padding"),
    "unk_token": ("unk",),
    "mask_token": ("mask",),
    "bos_token": ("cls", "s", "bos", "beginoftext", "beginofsentence", "startoftext", "endoftext"),
    "eos_token": ("sep", "/s", "eos", "endoftext", "endofsentence", "imend"),
}
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_MOST_UNUSED_IDS = 1_000_000


def is_tokenizer_json(path: str, encoding: str | None = None) -> bool:
    """Tell a tokenizer.json by its content, whatever its name."""
    return Path(path).is_file() and bool(_OPENING.match(TextFile(path, encoding).text()))


def read_tokenizer_json(path: str, encoding: str | None = None) -> TokenizerSpec:
    """Return the spec of a tokenizer.json. A tokenizer_config.json beside it may name the special tokens."""
    backend = _load(path, TextFile(path, encoding).text())
    config = read_optional_object(Path(path).with_name("tokenizer_config.json"))
    named = _evident_tokens(backend) | _configured_tokens(backend, config)
    for role, key in (("cls", "bos_token"), ("sep", "eos_token")):  # transformers' BERT code asks by these names.
        if named.get(key) == BERT_SPECIALS[role]:
            named.setdefault(f"{role}_token", named[key])
    return TokenizerSpec(
        "hfpretrained",
        huggingface=backend.to_str(),
        special_tokens=roles_of(named),
        huggingface_config=named | {key: config[key] for key in _KEPT_FOR_EXPORT if config.get(key)},
    )


def _load(path: str, content: str) -> Any:
    """Return the library's tokenizer, set to give a text the same ids every time, and all of them."""
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(content)
        backend.no_truncation()
        backend.no_padding()
        backend.encode(PROBE, PROBE)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises a bare Exception, or panics.
        raise InputError(f"{path}: is not a usable tokenizer.json: {' '.join(str(error).split())[:200]}") from error
    ids = backend.get_vocab().values()
    if not ids:
        raise InputError(f"{path}: the vocabulary is empty")
    framing = backend.encode("", "").ids
    if unknown := [number for number in framing if backend.id_to_token(number) is None]:
        raise InputError(f"{path}: its post_processor adds the id {unknown[0]}, which no token has")
    if max(ids) > len(ids) + _MOST_UNUSED_IDS:
        raise InputError(f"{path}: has only {len(ids):,} tokens, yet an id of {max(ids):,}")
    if getattr(backend.model, "dropout", None):
        logger.warning("%s: its dropout is turned off, since a text must get the same ids every time", path)
        backend.model.dropout = None
    return backend


def _evident_tokens(backend: Any) -> dict[str, str]:
    """Name the special tokens by where the file puts them, and else by their spelling."""
    # A large vocabulary may have learned "<s>" as a word, so it counts only where no token is declared.
    declared = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
    ids = declared or backend.get_vocab()
    bracketed = sorted(filter(_BRACKETED.fullmatch, ids), key=ids.__getitem__, reverse=True)  # The lowest id wins.
    by_name = {re.sub(r"[^a-z0-9/]", "", token.lower()): token for token in bracketed}
    named = {}
    for key, names in _USUAL_NAMES.items():
        if found := [by_name[name] for name in names if name in by_name]:
            named[key] = found[0]
    if unknown := getattr(backend.model, "unk_token", None):
        named["unk_token"] = unknown
    framed = backend.encode(probe_text(backend))
    if own := [at for at, text in enumerate(framed.sequence_ids) if text is not None]:
        for key, ends in (("bos_token", framed.ids[: own[0]]), ("eos_token", framed.ids[own[-1] + 1 :])):
            if ends:
                named[key] = backend.id_to_token(ends[0])
    return named


def _configured_tokens(backend: Any, config: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens that the config names and the vocabulary has: the config may be another's."""
    named = {}
    for key in (*_USUAL_NAMES, "cls_token", "sep_token"):
        token = config.get(key)
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            named[key] = token
    return named
