"""Choose the one tokenizer on which the flags and the stored files agree."""

from collections.abc import Mapping, Sequence
from typing import Any

from tencentpretrain.checkpoint.image_tokenizer import ImageTokenizer
from tencentpretrain.checkpoint.weights import is_checkpoint, read_checkpoint
from tencentpretrain.config import TokenizerConfig
from tencentpretrain.config.data import EncodingConfig, ImageTokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import PROBE, ROLES, Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.loading import restore_tokenizer, tokenizer_from_flags
from tencentpretrain.tokenizers.simple import NoTextTokenizer
from tencentpretrain.tokenizers.trimmed import TrimmedTokenizer

Stored = tuple[object, Mapping[str, Any]]
"""A dataset or checkpoint by name, and what it says about itself."""
# The image tokenizer's codes are added to the model's vocabulary, so these names say only how text is cut, if at all.
_WITH_CODES = {"text_image": None, "multimodal": None, "image": "virtual", "vqgan": "virtual"}


def choose_tokenizer(
    settings: Settings, stored: Sequence[Stored] = (), prefix: str = "", kind: str = "bert"
) -> Tokenizer:
    """Return the one tokenizer on which the stored files and the flags agree.

    `prefix` is `tgt_` for the target side, and `kind` is for a vocabulary of which nothing says more.
    """
    flags = {name: settings[prefix + name] for name in options_of(TokenizerConfig) if settings.is_given(prefix + name)}
    if flags.get("tokenizer") in _WITH_CODES:
        flags["tokenizer"] = _WITH_CODES[flags["tokenizer"]]
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("tokenizer") == "virtual":
        raise InputError(f"this command reads text, but has {settings.describe(prefix + 'tokenizer')}")
    key = f"{prefix}tokenizer"
    if "vocab_path" in flags and is_checkpoint(flags["vocab_path"]):
        stored = [*stored, _carried_by(flags.pop("vocab_path"), key)]
    specs: list[object] = []
    candidates = []
    for source, about in stored:
        if key in about and about[key] not in specs:  # A corpus may have a thousand shards.
            specs.append(about[key])
            candidates.append(restore_tokenizer(about[key], source))
    if flags or not candidates:
        reading = settings.build(EncodingConfig)
        assumed = {"tokenizer": kind} if not candidates and kind != "bert" else {}
        first = candidates[0] if candidates else None
        candidates.append(tokenizer_from_flags(assumed | flags, first, prefix, reading))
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
    return _within_word_table(chosen, stored, prefix)


def _carried_by(path: str, key: str) -> Stored:
    about = read_checkpoint(path).about
    if "tokenizer" not in about:
        raise InputError(f"{path}: carries no tokenizer; name the vocabulary that it was trained with")
    return path, {key: about["tokenizer"], **about}


def _within_word_table(tokenizer: Tokenizer, stored: Sequence[Stored], prefix: str) -> Tokenizer:
    """Some published models have more tokens than rows, since tokens were added that the model never learned."""
    for name, about in stored:
        config = about.get("config", {})
        rows = config.get(f"{prefix}vocab_size") or config.get("vocab_size") or len(tokenizer)
        if f"{prefix}tokenizer" in about and tokenizer.spec.kind == "hfpretrained" and rows < len(tokenizer):
            return TrimmedTokenizer(tokenizer.spec, str(name), rows)
    return tokenizer


def no_text_tokenizer(settings: Settings) -> Tokenizer:
    """Return the stand-in of a model that reads no text."""
    settings.mark_needless(options_of(TokenizerConfig), "there is no text")
    return NoTextTokenizer(TokenizerSpec("virtual"), "this model")


def choose_target_tokenizer(settings: Settings, stored: Sequence[Stored], source: Tokenizer) -> Tokenizer:
    """Return the source side's tokenizer, unless a file or a flag names another."""
    names_files = any(name in settings and settings[name] for name in ("tgt_vocab_path", "tgt_spm_model_path"))
    if names_files or any("tgt_tokenizer" in about for _, about in stored):
        # A file that carries only one tokenizer uses it on both sides.
        sides = [
            (name, {"tgt_tokenizer": about["tokenizer"], **about})
            for name, about in stored
            if "tokenizer" in about and _has_target_side(about)
        ]
        return choose_tokenizer(settings, sides, prefix="tgt_")
    settings.mark_needless([f"tgt_{name}" for name in options_of(TokenizerConfig)], "there is no --tgt_vocab_path")
    return source


def choose_image_tokenizer(settings: Settings, about: Mapping[str, Any]) -> ImageTokenizer:
    """Open the image tokenizer of the flags, or else the one that a checkpoint remembers."""
    config, stored = settings.build(ImageTokenizerConfig), about.get("vqgan", {})
    if config.vqgan_model_path:
        chosen = ImageTokenizer(config.vqgan_model_path, config.vqgan_config_path)
    elif stored:
        chosen = ImageTokenizer(stored["model_path"], stored["config_path"])
    else:
        advice = "scripts/train_image_tokenizer.py makes one"
        raise InputError(f"this needs an image tokenizer in --vqgan_model_path; {advice}")
    if stored and stored["fingerprint"] != chosen.fingerprint:
        learned = stored["model_path"]
        raise InputError(f"{chosen.path}: is not the image tokenizer that the model learned, {learned} as it was")
    settings.mark_used(options_of(ImageTokenizerConfig))
    return chosen


def _has_target_side(about: Mapping[str, Any]) -> bool:
    return "config" not in about or about["config"].get("decoder") is not None


def _agree(first: Tokenizer, second: Tokenizer) -> bool:
    """A Hugging Face tokenizer may be a vocab.txt in another form, or the same file saved by another version."""
    if first.spec == second.spec or "hfpretrained" not in (first.spec.kind, second.spec.kind):
        return first.spec == second.spec
    one, other = ([own.encode(PROBE), *map(own.find_special, ROLES)] for own in (first, second))
    return len(first) == len(second) and one == other and _visible(first) == _visible(second)


def _visible(tokenizer: Tokenizer) -> list[str]:
    return ["".join(token.split()) for token in tokenizer.tokens]  # Readers differ on white space within a token.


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
