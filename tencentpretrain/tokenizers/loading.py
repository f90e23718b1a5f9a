"""From flags, or from what a dataset or checkpoint carries, to a tokenizer."""

import base64
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tencentpretrain.config import Settings, TokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.files.json_text import read_object
from tencentpretrain.files.text import check_file
from tencentpretrain.registry import Registry
from tencentpretrain.tokenizers.base import PROBE, ROLES, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.bpe import BpeTokenizer
from tencentpretrain.tokenizers.huggingface import HuggingFaceTokenizer, read_huggingface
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

Stored = tuple[object, Mapping[str, Any]]
"""A dataset or checkpoint by name, and what it says about itself."""

# The image tokenizer's codes are added to the model's vocabulary, so these names say only how text is cut, if at all.
_WITH_CODES = {"text_image": None, "multimodal": None, "image": "virtual", "vqgan": "virtual"}
_FILES = {"vocabulary": None, "sentencepiece": None, "huggingface": None}


def load_tokenizer(config: TokenizerConfig) -> Tokenizer:
    return _from_flags({name: value for name, value in config.to_dict().items() if value is not None}, None, "", None)


def restore_tokenizer(stored: Mapping[str, Any], source: object) -> Tokenizer:
    try:
        spec = TokenizerSpec(**stored)
    except TypeError as error:
        raise InputError(f"{source}: its tokenizer is damaged") from error
    return str2tokenizer[spec.kind](spec, str(source))


def choose_tokenizer(
    settings: Settings, stored: Sequence[Stored] = (), prefix: str = "", kind: str = "bert"
) -> Tokenizer:
    """The one tokenizer on which the stored files and the flags agree.

    `prefix` is `tgt_` for the target side, and `kind` is for a vocabulary of which nothing says more.
    """
    flags = {name: settings[prefix + name] for name in options_of(TokenizerConfig) if settings.is_given(prefix + name)}
    if flags.get("tokenizer") in _WITH_CODES:
        flags["tokenizer"] = _WITH_CODES[flags["tokenizer"]]
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("tokenizer") == "virtual":
        raise InputError(f"this command reads text, but has {settings.describe(prefix + 'tokenizer')}")
    key = f"{prefix}tokenizer"
    candidates = [restore_tokenizer(about[key], source) for source, about in stored if key in about]
    if flags or not candidates:
        encoding = settings["encoding"] if settings.is_typed("encoding") else None
        assumed = {"tokenizer": kind} if not candidates and kind != "bert" else {}
        candidates.append(_from_flags(assumed | flags, candidates[0] if candidates else None, prefix, encoding))
    chosen = candidates[0]
    for other in candidates[1:]:
        if not _agree(chosen, other):
            raise InputError(f"the tokenizers of {chosen.source} and {other.source} differ: {_contrast(chosen, other)}")
    chosen = next((one for one in candidates if one.spec.kind == "hfpretrained"), chosen)  # It exports best.
    if chosen.spec.kind == "hfpretrained" and flags.get("tokenizer", "hfpretrained") != "hfpretrained":
        settings.mark_needless([f"{prefix}tokenizer", f"{prefix}merges_path"], "a Hugging Face tokenizer is whole")
    if not chosen.uses_lower_case:
        settings.mark_needless([f"{prefix}do_lower_case"], "this tokenizer never changes case")
    if "spm_model_path" in flags:
        settings.mark_needless([f"{prefix}vocab_path"], "the SentencePiece model holds the vocabulary")
    return chosen


def no_text_tokenizer(settings: Settings) -> Tokenizer:
    settings.mark_needless(options_of(TokenizerConfig), "there is no text")
    return NoTextTokenizer(TokenizerSpec("virtual"), "this model")


def choose_target_tokenizer(settings: Settings, stored: Sequence[Stored], source: Tokenizer) -> Tokenizer:
    """The source side's, unless a file or a flag names another."""
    files = ("tgt_vocab_path", "tgt_spm_model_path")
    if any(name in settings and settings[name] for name in files) or any(
        "tgt_tokenizer" in about for _, about in stored
    ):
        # A file that carries only one tokenizer uses it on both sides.
        sides = [
            (name, {"tgt_tokenizer": about["tokenizer"], **about})
            for name, about in stored
            if "tokenizer" in about and _has_target_side(about)
        ]
        return choose_tokenizer(settings, sides, prefix="tgt_")
    settings.mark_needless([f"tgt_{name}" for name in options_of(TokenizerConfig)], "there is no --tgt_vocab_path")
    return source


def _has_target_side(about: Mapping[str, Any]) -> bool:
    return "config" not in about or about["config"].get("decoder") is not None


def _from_flags(flags: Mapping[str, str], base: Tokenizer | None, prefix: str, encoding: str | None) -> Tokenizer:
    """What the flags leave open is taken from `base`."""
    spec, path = base.spec if base else TokenizerSpec("bert"), flags.get("spm_model_path") or flags.get("vocab_path")
    changes: dict[str, Any] = {"kind": flags.get("tokenizer", spec.kind)}
    if path and (is_huggingface(path) or flags.get("tokenizer") == "hfpretrained"):
        return _with_map(read_huggingface(path), flags, path)
    if path and changes["kind"] == "hfpretrained":  # The stored tokenizer is one, but this file is not.
        spec, changes["kind"] = TokenizerSpec("bert"), "bert"
    if "do_lower_case" in flags:
        changes["lower_case"] = flags["do_lower_case"] == "true"
    if "merges_path" in flags and changes["kind"] == "bpe":
        changes["merges"] = _read_merges(flags["merges_path"], encoding)
    if path and "spm_model_path" in flags:
        model = check_file(check_exists(path)).read_bytes()
        changes |= _FILES | {"sentencepiece": base64.b64encode(model).decode()}
    elif path:
        changes |= _FILES | {"vocabulary": read_vocabulary(path, encoding)}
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


def _agree(first: Tokenizer, second: Tokenizer) -> bool:
    """A Hugging Face tokenizer may be a vocab.txt in another form, or the same file saved by another version."""
    if first.spec == second.spec or "hfpretrained" not in (first.spec.kind, second.spec.kind):
        return first.spec == second.spec
    one, other = ([own.encode(PROBE), *map(own.find_special, ROLES)] for own in (first, second))
    return len(first) == len(second) and one == other and _visible(first) == _visible(second)


def _visible(tokenizer: Tokenizer) -> list[str]:
    return ["".join(token.split()) for token in tokenizer.tokens]  # Readers differ on white space within a token.


def _read_merges(path: str, encoding: str | None) -> list[str]:
    merges = []
    for number, line in enumerate(read_lines(path, encoding)[1:], 2):  # The first line names a version.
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


def _contrast(first: Tokenizer, second: Tokenizer) -> str:
    one, other = first.spec, second.spec
    if one.kind != other.kind:
        return f"{one.kind} against {other.kind}"
    if len(first) != len(second):
        return f"{len(first)} tokens against {len(second)}"
    for number, (token, rival) in enumerate(zip(first.tokens, second.tokens, strict=True)):
        if token != rival:
            return f"id {number} is {token!r} against {rival!r}"
    if one.lower_case != other.lower_case:
        return f"do_lower_case {one.lower_case} against {other.lower_case}".lower()
    if one.special_tokens != other.special_tokens:
        return f"special tokens {[*one.special_tokens.values()]} against {[*other.special_tokens.values()]}"
    return "they have the same tokens but split text by different rules"
