"""Any of our tokenizers as the files that transformers' AutoTokenizer loads."""

import base64
import json
import logging
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.config import ModelConfig
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.tokenizers.base import PROBE, Tokenizer
from tencentpretrain.tokenizers.bpe import BpeTokenizer
from tencentpretrain.tokenizers.sentence_piece import SentencePieceTokenizer
from tencentpretrain.tokenizers.simple import CharTokenizer
from tencentpretrain.tokenizers.word_piece import LONGEST_WORD, WordPieceTokenizer

logger = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "sentencepiece.bpe.model")
_ROLES = {"pad": "pad", "unk": "unk", "cls": "cls", "sep": "sep", "mask": "mask", "bos": "cls", "eos": "sep"}


def tokenizer_files(
    tokenizer: Tokenizer, is_prompted: bool, config: ModelConfig, their_config: Mapping[str, Any]
) -> dict[str, str | bytes]:
    """Return the content of each file by name. A prompt gets no closing SEP, so that generation continues it."""
    if tokenizer.spec.kind == "speech2text":
        return _speech2text_files(tokenizer)
    content, about = tokenizer.spec.huggingface, named_tokens(tokenizer)
    if content is None:
        content = rebuild(tokenizer, is_prompted).to_str()
    elif is_prompted and tokenizer.frame([[-1]], sys.maxsize).ids[-1] != -1:  # No token has the id -1.
        content = _without_closing(tokenizer, content)
    inputs = ["input_ids", "attention_mask"]
    if "seg" in config.embedding and config.segments_num > 1:
        inputs.insert(1, "token_type_ids")
    about = {"model_input_names": inputs} | about
    if "pos" in config.embedding:
        about["model_max_length"] = min(config.max_seq_length, about.get("model_max_length", config.max_seq_length))
    # For some model types, such as qwen2, AutoTokenizer overrules any class that is named by one which keeps only the
    # vocabulary of tokenizer.json. With an empty name it takes the file as it is.
    for class_name in ("PreTrainedTokenizerFast", ""):
        settings = json.dumps(about | {"tokenizer_class": class_name}, indent=2, ensure_ascii=False)
        files = {"tokenizer.json": content, "tokenizer_config.json": settings}
        if _loads_unchanged(files, their_config):
            return dict(files)
    raise InputError(f"this version of transformers gives a {their_config['model_type']} model another tokenizer")


def named_tokens(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the settings for tokenizer_config.json, with the special tokens under transformers' names."""
    about = tokenizer.spec.huggingface_config
    if "eos_token" in about or "sep_token" in about:
        return about
    present = {name: role for name, role in _ROLES.items() if tokenizer.find_special(role) is not None}
    return {f"{name}_token": tokenizer.spec.special_tokens[role] for name, role in present.items()} | about


def _loads_unchanged(files: Mapping[str, str], their_config: Mapping[str, Any]) -> bool:
    """Say whether AutoTokenizer, given these files beside that config, encodes as their tokenizer.json says."""
    import tokenizers

    transformers = import_extra("transformers", "transformers", "exporting a tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**files, "config.json": json.dumps({"model_type": their_config["model_type"]})}.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        except Exception:  # A class for another kind of vocabulary raises whatever it meets.
            return False
    ours = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    one, other = (json.loads(own.to_str()) for own in (ours, loaded))
    has_same_rules = all(one[part] == other[part] for part in ("normalizer", "pre_tokenizer", "model"))
    is_same_size = ours.get_vocab_size() == loaded.get_vocab_size()
    return has_same_rules and is_same_size and ours.encode(PROBE, PROBE).ids == loaded.encode(PROBE, PROBE).ids


def _speech2text_files(tokenizer: Tokenizer) -> dict[str, str | bytes]:
    roles = {"pad": "pad", "unk": "unk", "bos": "cls", "eos": "sep"}
    about = {f"{name}_token": tokenizer.spec.special_tokens[role] for name, role in roles.items()}
    return {
        "vocab.json": json.dumps(tokenizer.ids, indent=2, ensure_ascii=False),
        "sentencepiece.bpe.model": base64.b64decode(tokenizer.spec.sentencepiece or ""),
        "tokenizer_config.json": json.dumps(about | {"tokenizer_class": "Speech2TextTokenizer"}, indent=2),
    }


def rebuild(tokenizer: Tokenizer, is_prompted: bool) -> Any:
    """Return a tokenizer of our own kinds as one of the `tokenizers` library."""
    import tokenizers
    from tokenizers import decoders, models, normalizers, pre_tokenizers

    ids, unknown = tokenizer.ids, tokenizer.spec.special_tokens["unk"]
    if isinstance(tokenizer, WordPieceTokenizer):
        built = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown, max_input_chars_per_word=LONGEST_WORD))
        built.normalizer = normalizers.BertNormalizer(lowercase=tokenizer.spec.lower_case)
        built.pre_tokenizer, built.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif isinstance(tokenizer, CharTokenizer):
        built = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=unknown))
        built.normalizer = normalizers.Strip()
        if tokenizer.separator:
            built.pre_tokenizer = pre_tokenizers.Split(tokenizer.separator, "removed")
        else:
            built.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
            built.decoder = decoders.Fuse()
    elif isinstance(tokenizer, BpeTokenizer):
        pairs = ((left, right) for left, right in map(str.split, tokenizer.spec.merges or ()))
        merges = [pair for pair in pairs if all(symbol in ids for symbol in (*pair, "".join(pair)))]
        built = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown if unknown in ids else None))
        built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif isinstance(tokenizer, SentencePieceTokenizer):
        built = _rebuild_sentencepiece(tokenizer)
    else:
        raise InputError(f"the {tokenizer.spec.kind} tokenizer has no Hugging Face form")
    if built.encode(PROBE).ids != tokenizer.encode(PROBE):
        logger.warning("The exported tokenizer does not give the same ids for %r; compare it on your text", PROBE)
    built.post_processor = _template(tokenizer, is_prompted)
    return built


def _without_closing(tokenizer: Tokenizer, content: str) -> str:
    import tokenizers

    built = tokenizers.Tokenizer.from_str(content)
    built.post_processor = _template(tokenizer, is_prompted=True)
    return built.to_str()


def _template(tokenizer: Tokenizer, is_prompted: bool) -> Any:
    from tokenizers import processors

    framing = {"cls": tokenizer.opening, "sep": [tokenizer.special("sep")]}
    return processors.TemplateProcessing(
        single="cls $A" if is_prompted else "cls $A sep",
        pair="cls $A sep $B:1 sep:1",
        special_tokens=[
            {"id": role, "ids": ids, "tokens": [tokenizer.tokens[one] for one in ids]} for role, ids in framing.items()
        ],
    )


def sentencepiece_proto(tokenizer: Tokenizer) -> Any:
    """Return the parsed file of the tokenizer's SentencePiece model."""
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "transformers", "exporting a SentencePiece model")
    return messages.ModelProto.FromString(base64.b64decode(tokenizer.spec.sentencepiece or ""))


def _rebuild_sentencepiece(tokenizer: Tokenizer) -> Any:
    import tokenizers
    from tokenizers import decoders, models, normalizers

    proto = sentencepiece_proto(tokenizer)
    scores, ids = {piece.piece: piece.score for piece in proto.pieces}, tokenizer.ids
    training, cleaning = proto.trainer_spec, proto.normalizer_spec
    model: Any
    if training.model_type == training.UNIGRAM:
        pieces = [(token, scores.get(token, 0.0)) for token in tokenizer.tokens]
        model = models.Unigram(pieces, tokenizer.special("unk"), training.byte_fallback)
    else:  # The better a piece's score, the earlier any merge that makes it.
        ranked = sorted(scores, key=lambda piece: -scores[piece])
        cuts = ((piece[:at], piece[at:]) for piece in ranked for at in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown = tokenizer.spec.special_tokens["unk"]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
    steps: list[Any] = [normalizers.Precompiled(cleaning.precompiled_charsmap)] if cleaning.precompiled_charsmap else []
    if cleaning.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    undo: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if cleaning.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
        undo.append(decoders.Strip(" ", 1, 0))
    built = tokenizers.Tokenizer(model)
    built.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    built.decoder = decoders.Sequence(undo)
    return built
