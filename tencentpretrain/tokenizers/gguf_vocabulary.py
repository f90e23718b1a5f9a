"""A tokenizer in the terms of llama.cpp, which has rules of its own by name and reads only a vocabulary."""

import base64
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.base import ROLES, Tokenizer
from tencentpretrain.tokenizers.bpe import BpeTokenizer
from tencentpretrain.tokenizers.byte_level import GPT2_PATTERN, LLAMA3_PATTERN, QWEN2_PATTERN, find_pattern
from tencentpretrain.tokenizers.export import rebuild, sentencepiece_proto
from tencentpretrain.tokenizers.sentence_piece import SentencePieceTokenizer

logger = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # In GGUF and in SentencePiece alike.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# By the pattern that cuts words, and by whether a word of the vocabulary is taken whole without merging.
_SPLITTERS = {
    (GPT2_PATTERN, False): "gpt-2",
    (LLAMA3_PATTERN, True): "llama-bpe",
    (LLAMA3_PATTERN, False): "smaug-bpe",
    (QWEN2_PATTERN, False): "qwen2",
}


@dataclass
class _Pieces:
    """Says how a SentencePiece model cuts text, whether it came as its own file or as a tokenizer.json."""

    is_unigram: bool
    scores: Mapping[str, float]
    has_bytes: bool
    adds_space: bool = False
    collapses_spaces: bool = False
    charsmap: bytes = b""
    types: dict[str, int] = field(default_factory=dict)


def add_vocabulary(writer: Any, tokenizer: Tokenizer, rows: int) -> None:
    """Give a GGUFWriter the tokenizer of a model with `rows` word vectors, or refuse one that llama.cpp cannot run."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        pieces = _pieces_of_proto(tokenizer)
        _add_pieces(writer, pieces, tokenizer, rows)
        types = pieces.types
    else:
        backend = _backend_of(tokenizer)
        content = json.loads(backend.to_str())
        types = {one["content"]: _CONTROL if one["special"] else _USER_DEFINED for one in content["added_tokens"]}
        if any(one[key] for one in content["added_tokens"] for key in ("lstrip", "rstrip", "single_word")):
            _warn("ignores lstrip, rstrip and single_word of added tokens")
        if any(step["type"] == "ByteLevel" for step in _steps(content["pre_tokenizer"])):
            _add_merges(writer, backend, content)
        else:
            pieces = _pieces_of_json(content)
            _add_pieces(writer, pieces, tokenizer, rows)
            if pieces.has_bytes:
                types |= dict.fromkeys(filter(_BYTE_TOKEN.fullmatch, tokenizer.tokens), _BYTE)
    _add_tokens(writer, tokenizer, types, rows)
    _add_framing(writer, tokenizer)
    template = tokenizer.spec.huggingface_config.get("chat_template")
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _warn(difference: str) -> None:
    logger.warning("llama.cpp %s, so some texts get other ids there", difference)


def _backend_of(tokenizer: Tokenizer) -> Any:
    import tokenizers

    if tokenizer.spec.huggingface is not None:
        return tokenizers.Tokenizer.from_str(tokenizer.spec.huggingface)
    if isinstance(tokenizer, BpeTokenizer):
        return rebuild(tokenizer, is_prompted=True)
    raise InputError(f"GGUF takes a byte-level BPE or SentencePiece, not the {tokenizer.spec.kind} tokenizer")


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a tokenizer.json's normalizer or pre_tokenizer."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part.get("normalizers", part.get("pretokenizers", [])) for step in _steps(inner)]


def _check_plain_merges(model: dict[str, Any]) -> None:
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise InputError(f"llama.cpp has no tokenizer with {key}")


def _add_merges(writer: Any, backend: Any, content: dict[str, Any]) -> None:
    model, steps = content["model"], _steps(content["pre_tokenizer"])
    if model["type"] != "BPE":
        raise InputError(f"llama.cpp has no byte-level {model['type']} tokenizer")
    _check_plain_merges(model)
    for step in _steps(content["normalizer"]):
        if step["type"] != "NFC":
            raise InputError(f"llama.cpp has no byte-level BPE with the normalizer {step['type']}")
        _warn("does not normalise text to NFC")
    backend.normalizer = None
    cuts_digits = steps[0] == {"type": "Digits", "individual_digits": True}
    if cuts_digits and len(steps) == 2:
        backend.pre_tokenizer = backend.pre_tokenizer[1]
    splitter = _SPLITTERS.get((find_pattern(backend) or "", model["ignore_merges"]))
    if splitter is None:
        raise InputError(
            "the tokenizer's pre_tokenizer, with its ignore_merges, is not that of GPT-2, SmolLM, Llama 3 or Qwen2, "
            "and llama.cpp knows such rules only by name"
        )
    if not model["merges"]:
        raise InputError("llama.cpp takes no BPE without merges")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if cuts_digits else splitter)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])


def _pieces_of_proto(tokenizer: SentencePieceTokenizer) -> _Pieces:
    proto = sentencepiece_proto(tokenizer)
    training, cleaning = proto.trainer_spec, proto.normalizer_spec
    if training.model_type not in (training.UNIGRAM, training.BPE) or training.treat_whitespace_as_suffix:
        raise InputError("llama.cpp runs SentencePiece only with model_type unigram or bpe, and spaces as prefixes")
    types = dict.fromkeys(tokenizer.tokens, _CONTROL) | {piece.piece: piece.type for piece in proto.pieces}
    if _USER_DEFINED in types.values() and cleaning.add_dummy_prefix:
        _warn("puts a space after each of SentencePiece's user_defined_symbols")
    if any(token.endswith(",") and token[-2:-1].isdigit() for token in tokenizer.tokens):
        _warn("keeps the pieces whole that end in a digit and a comma")
    return _Pieces(
        is_unigram=training.model_type == training.UNIGRAM,
        scores={piece.piece: piece.score for piece in proto.pieces},
        has_bytes=training.byte_fallback,
        adds_space=cleaning.add_dummy_prefix,
        collapses_spaces=cleaning.remove_extra_whitespaces,
        charsmap=cleaning.precompiled_charsmap,
        types=types,
    )


def _pieces_of_json(content: dict[str, Any]) -> _Pieces:
    model = content["model"]
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
    elif model["type"] == "BPE":  # llama.cpp joins the pair whose piece has the best score.
        _check_plain_merges(model)
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
    else:
        raise InputError(f"GGUF takes a byte-level BPE or SentencePiece, not a {model['type']} tokenizer")
    pieces, marks_spaces = _Pieces(model["type"] == "Unigram", scores, model["byte_fallback"]), False
    for step in (*_steps(content["normalizer"]), *_steps(content["pre_tokenizer"])):
        if step["type"] == "Precompiled":
            pieces.charsmap = base64.b64decode(step["precompiled_charsmap"])
        elif step["type"] in ("Strip", "WhitespaceSplit") or step.get("pattern") == {"Regex": " {2,}"}:
            pieces.collapses_spaces = True
        elif step == {"type": "Prepend", "prepend": "▁"}:
            pieces.adds_space = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == "▁":
            pieces.adds_space |= step["prepend_scheme"] != "never"
            marks_spaces = True
        else:
            raise InputError(f"llama.cpp has no SentencePiece tokenizer with the step {step['type']}")
    if not marks_spaces:
        raise InputError(f"GGUF takes a byte-level BPE or SentencePiece, and this {model['type']} is neither")
    return pieces


def _add_pieces(writer: Any, pieces: _Pieces, tokenizer: Tokenizer, rows: int) -> None:
    if pieces.is_unigram:
        if pieces.has_bytes:
            _warn("has no byte_fallback for a unigram model")
        writer.add_remove_extra_whitespaces(pieces.collapses_spaces)
        if pieces.charsmap:
            writer.add_precompiled_charsmap(pieces.charsmap)
    elif not pieces.has_bytes:
        raise InputError("llama.cpp runs SentencePiece's BPE only with byte_fallback")
    elif pieces.charsmap or pieces.collapses_spaces:
        _warn("normalises neither characters nor spaces for SentencePiece's BPE")
    writer.add_tokenizer_model("t5" if pieces.is_unigram else "llama")
    writer.add_add_space_prefix(pieces.adds_space)
    worst = min(pieces.scores.values(), default=0.0)
    scores = [float(pieces.scores.get(token, worst)) for token in tokenizer.tokens]
    writer.add_token_scores(scores + [worst] * (rows - len(scores)))


def _add_tokens(writer: Any, tokenizer: Tokenizer, types: Mapping[str, int], rows: int) -> None:
    """Add a token for each row. One with a role is special, unless it is also a byte, as LLaMA's PAD is."""
    roles = {tokenizer.spec.special_tokens[role]: _CONTROL for role in ROLES}
    known = roles | {token: kind for token, kind in types.items() if kind != _NORMAL}
    spare = range(len(tokenizer), rows)
    writer.add_token_list([*tokenizer.tokens, *(f"<unused {number}>" for number in spare)])
    writer.add_token_types([known.get(token, _NORMAL) for token in tokenizer.tokens] + [_UNUSED] * len(spare))


def _add_framing(writer: Any, tokenizer: Tokenizer) -> None:
    """Say how a prompt begins and where a text ends, as our own generation has them."""
    if len(tokenizer.opening) > 1:
        raise InputError(f"llama.cpp opens a text with one token at most, not with {tokenizer.opening}")
    # A chat template takes the first of these as its eos_token.
    end = tokenizer.find_special("sep")
    stops = sorted(tokenizer.spec.stop_ids, key=lambda number: number != end) or [tokenizer.special("sep")]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, number in zip(adders, stops, strict=False):
        add(number)
    if len(stops) > len(adders):
        logger.warning("GGUF names three end tokens, so llama.cpp may not stop at the ids %s", stops[len(adders) :])
    starts = [*tokenizer.opening, tokenizer.find_special("cls"), stops[0]]
    writer.add_bos_token_id(next(number for number in starts if number is not None))
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)
    for role, add in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
        if (found := tokenizer.find_special(role)) is not None:
            add(found)
