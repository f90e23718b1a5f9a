"""From flags, or from what a dataset or checkpoint carries, to a tokenizer."""

import base64
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tencentpretrain.config import TokenizerConfig
from tencentpretrain.config.data import EncodingConfig
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.files.json_text import read_object
from tencentpretrain.files.text import check_file
from tencentpretrain.registry import Registry
from tencentpretrain.tokenizers.base import ROLES, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.bpe import BpeTokenizer
from tencentpretrain.tokenizers.huggingface import HuggingFaceTokenizer, read_huggingface
from tencentpretrain.tokenizers.json_file import is_tokenizer_json, read_tokenizer_json
from tencentpretrain.tokenizers.sentence_piece import RenumberedTokenizer, SentencePieceTokenizer, XlmRobertaTokenizer
from tencentpretrain.tokenizers.simple import CharTokenizer, NoTextTokenizer, SpaceTokenizer
from tencentpretrain.tokenizers.vocabulary import check_exists, read_lines, read_vocabulary
from tencentpretrain.tokenizers.word_piece import WordPieceTokenizer


def _bert_tokenizer(spec: TokenizerSpec, source: str) -> Tokenizer:
    return WordPieceTokenizer(spec, source) if spec.vocabulary else SentencePieceTokenizer(spec, source)


str2tokenizer: Registry[Callable[[TokenizerSpec, str], Tokenizer]] = Registry(
    "tokenizer",
    {
        "bert": _bert_tokenizer,
        "char": CharTokenizer,
        "space": SpaceTokenizer,
        "bpe": BpeTokenizer,
        "xlmroberta": XlmRobertaTokenizer,
        "hfpretrained": HuggingFaceTokenizer,
        "speech2text": RenumberedTokenizer,
        "virtual": NoTextTokenizer,
    },
)

_FILES = {"vocabulary": None, "sentencepiece": None, "huggingface": None}


def load_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Build the tokenizer that the config describes, from the files that it names."""
    flags = {name: value for name, value in config.to_dict().items() if value is not None}
    return tokenizer_from_flags(flags, base=None, prefix="", reading=None)


def restore_tokenizer(stored: Mapping[str, Any], source: object) -> Tokenizer:
    """Rebuild a tokenizer from what `Tokenizer.to_dict` stored. `source` names it in messages."""
    try:
        spec = TokenizerSpec(**stored)
    except TypeError as error:
        raise InputError(f"{source}: its tokenizer is damaged") from error
    return str2tokenizer[spec.kind](spec, str(source))


def tokenizer_from_flags(
    flags: Mapping[str, str], base: Tokenizer | None, prefix: str, reading: EncodingConfig | None
) -> Tokenizer:
    """Build the tokenizer that the flags describe, and take what they leave open from `base`."""
    spec = base.spec if base else TokenizerSpec("bert")
    path = flags.get("spm_model_path") or flags.get("vocab_path")
    changes: dict[str, Any] = {"kind": flags.get("tokenizer", spec.kind)}
    encoding = reading.encoding if reading else None
    if path and "spm_model_path" not in flags and is_tokenizer_json(path, encoding):
        return _with_map(read_tokenizer_json(path, encoding), flags, path)
    if path and (is_huggingface(path) or flags.get("tokenizer") == "hfpretrained"):
        return _with_map(read_huggingface(path), flags, path)
    if path and changes["kind"] == "hfpretrained":  # The stored tokenizer is one, but this file is not.
        spec, changes["kind"] = TokenizerSpec("bert"), "bert"
    if "do_lower_case" in flags:
        changes["lower_case"] = flags["do_lower_case"] == "true"
    if "merges_path" in flags and changes["kind"] == "bpe":
        changes["merges"] = _read_merges(flags["merges_path"], reading)
    if path and "spm_model_path" in flags:
        model = check_file(check_exists(path)).read_bytes()
        changes |= _FILES | {"sentencepiece": base64.b64encode(model).decode()}
    elif path:
        changes |= _FILES | {"vocabulary": read_vocabulary(path, reading)}
    elif base is None:
        raise InputError(
            f"no vocabulary: give --{prefix}vocab_path (a file or hf:NAME) or --{prefix}spm_model_path; "
            "scripts/build_vocab.py trains one"
        )
    source = path or " ".join(f"--{prefix}{name} {value}" for name, value in flags.items())
    return _with_map(dataclasses.replace(spec, **changes), flags, source)


def _with_map(spec: TokenizerSpec, flags: Mapping[str, str], source: str) -> Tokenizer:
    if "special_tokens_map" in flags:
        spec = dataclasses.replace(spec, special_tokens=spec.special_tokens | _read_map(flags["special_tokens_map"]))
    return str2tokenizer[spec.kind](spec, source)


def _read_merges(path: str, reading: EncodingConfig | None) -> list[str]:
    merges = []
    for number, line in enumerate(read_lines(path, reading)[1:], 2):  # The first line names a version.
        if len(pair := line.split()) == 2:
            merges.append(" ".join(pair))
        elif pair:
            raise InputError(f"{path}:{number}: a merge is two symbols, not {len(pair)}")
    return merges


def _read_map(path: str) -> dict[str, str]:
    specials, keys = {}, [f"{role}_token" for role in ROLES]
    for key, token in read_object(path).items():
        if key not in keys:
            raise InputError(f"{path}: unknown key {key!r}{suggest(key, keys)}")
        if not isinstance(token, str):
            raise InputError(f"{path}: {key} must be a string, not {token!r}")
        specials[key.removesuffix("_token")] = token
    return specials
