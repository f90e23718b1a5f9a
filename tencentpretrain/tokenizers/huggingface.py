"""Any Hugging Face tokenizer. transformers is needed to read one, but not to restore a stored one."""

import base64
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.hub import fetch
from tencentpretrain.files.json_text import read_optional_object
from tencentpretrain.tokenizers.base import PROBE, Framed, Token, Tokenizer, TokenizerSpec, first_share
from tencentpretrain.tokenizers.byte_level import ByteLevelEncoder, find_pattern

_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_NAMED_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_KEPT_FOR_EXPORT = ("chat_template", "model_max_length", "padding_side", "split_special_tokens")
_CLEAN_UP = "clean_up_tokenization_spaces"
_UNSPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # What that key takes spaces from.


class HuggingFaceTokenizer(Tokenizer):
    """This tokenizer runs a tokenizer.json, and frames texts by its template."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        import tokenizers

        if spec.huggingface is None:
            raise InputError("the hfpretrained tokenizer needs a Hugging Face folder or model name in --vocab_path")
        self._backend = tokenizers.Tokenizer.from_str(spec.huggingface)
        self._backend.encode_special_tokens = True  # That is: encode their spelling as ordinary text.
        by_id = {number: token for token, number in self._backend.get_vocab().items()}
        super().__init__(spec, [by_id.get(number, f"<unused {number}>") for number in range(max(by_id) + 1)], source)

    def _encode(self, text: str) -> list[int]:
        if self.spec.special_tokens["unk"] in text:
            return [token.id for token in self._encode_with_spans(text)]
        if self._byte_level and not (self._added_words and self._added_words.search(text)):
            return self._byte_level.encode(text)
        return self._backend.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _byte_level(self) -> ByteLevelEncoder | None:
        """Return a faster way to the same ids, if this is a byte-level BPE of a usual kind."""
        pattern = find_pattern(self._backend)
        added = self._backend.get_added_tokens_decoder().values()
        may_hide_added_words = self._backend.normalizer and any(one.normalized and not one.special for one in added)
        if pattern is None or may_hide_added_words:
            return None
        own_ids = list(range(len(self)))  # So that the cache holds each number once.
        return ByteLevelEncoder(self._backend, pattern, own_ids)

    @functools.cached_property
    def _added_words(self) -> re.Pattern[str] | None:
        """Return a pattern for the added tokens that are not special, which the library finds before it cuts words."""
        words = [token.content for token in self._backend.get_added_tokens_decoder().values() if not token.special]
        return re.compile("|".join(map(re.escape, words))) if words else None

    def _encode_with_spans(self, text: str) -> list[Token]:
        encoded, unknown = self._backend.encode(text, add_special_tokens=False), self.spec.special_tokens["unk"]
        tokens = []
        for number, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            # Only its span tells UNK's spelling from a character that is unknown.
            is_spelled = self.tokens[number] == unknown and unknown in text[start:stop]
            tokens += [Token(part, start, stop) for part in (self._spell(unknown) if is_spelled else [number])]
        return tokens

    def encode_prompt(self, text: str) -> list[int]:
        return [token.id for token in self.encode_prompt_with_spans(text)]

    def encode_prompt_with_spans(self, text: str) -> list[Token]:
        """Encode a prompt, and return each id with the characters that it came from."""
        self._backend.encode_special_tokens = False
        try:
            encoded = self._backend.encode(text, add_special_tokens=False)
        finally:
            self._backend.encode_special_tokens = True
        return [Token(number, *span) for number, span in zip(encoded.ids, encoded.offsets, strict=True)]

    def _special_ids(self) -> set[int]:
        added = self._backend.get_added_tokens_decoder()
        return super()._special_ids() | {number for number, token in added.items() if token.special}

    def _spell(self, special: str) -> list[int]:
        has_pieces = type(self._backend.model).__name__ != "WordLevel"
        return super()._spell(special) if has_pieces else [self.special("unk")]

    def decode(self, ids: Iterable[int]) -> str:
        text = self._backend.decode(list(ids), skip_special_tokens=False)
        if self.spec.huggingface_config.get(_CLEAN_UP):
            for spaced in _UNSPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    @functools.cached_property
    def opening(self) -> list[int]:
        first = self._templates[0][0][0]
        return [] if isinstance(first, int) else first

    def frame(self, texts: Sequence[list[int]], limit: int) -> Framed:
        """Frame the texts as transformers does: a cut spares the special tokens, and shortens the longer text."""
        template = self._templates[len(texts) - 1]
        room = max(0, limit - sum(len(part) for part, _ in template if isinstance(part, list)))
        lengths = [min(len(text), room) for text in texts]
        if len(texts) == 2:
            lengths[0] = first_share(len(texts[0]), len(texts[1]), room)
            lengths[1] = min(lengths[1], room - lengths[0])
        starts = [len(text) - size if self.cuts_from_the_left else 0 for text, size in zip(texts, lengths, strict=True)]
        kept = [text[start : start + size] for text, start, size in zip(texts, starts, lengths, strict=True)]
        parts = [(kept[part] if isinstance(part, int) else part, kind) for part, kind in template]
        ids = [number for part, _ in parts for number in part][:limit] or [self.special("sep")]
        first_segment = len(ids) - sum(len(part) for part, kind in parts if kind)
        return Framed(ids, first_segment, sum(lengths) < sum(map(len, texts)))

    @functools.cached_property
    def _templates(self) -> list[list[tuple[int | list[int], int]]]:
        """Lay out one text and two as runs of special ids or the number of a text, each with its token type."""
        templates = []
        has_types = "token_type_ids" in self.spec.huggingface_config.get("model_input_names", ["token_type_ids"])
        word = probe_text(self._backend)
        for second in (None, word):
            probe = self._backend.encode(word, second)
            types = probe.type_ids if has_types else [0] * len(probe.ids)
            tokens = zip(probe.ids, probe.sequence_ids, types, strict=True)
            runs = groupby(tokens, lambda token: token[1:])
            template = [([token[0] for token in run] if text is None else text, kind) for (text, kind), run in runs]
            templates.append(template)
        return templates


def has_tokenizer(folder: Path) -> bool:
    """Say whether the folder holds a tokenizer's files."""
    return any(path for pattern in _FILES for path in folder.glob(pattern))


def read_huggingface(name: str | Path) -> TokenizerSpec:
    """Load the tokenizer of a folder or hf:NAME with transformers, and return its spec."""
    transformers = import_extra("transformers", "transformers", f"the tokenizer of {name}")
    folder = fetch(name)
    if not has_tokenizer(folder):
        raise InputError(f"{name}: holds no tokenizer")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if type(loaded).__name__ == "Speech2TextTokenizer":  # The one that has no such backend.
            if unmet := [key for key in ("do_upper_case", "lang_codes", "sp_model_kwargs") if getattr(loaded, key, 0)]:
                raise InputError(f"{', '.join(unmet)} cannot be imported")
            model, ends = base64.b64encode(loaded.sp_model.serialized_model_proto()).decode(), [loaded.eos_token_id]
            vocabulary = loaded.convert_ids_to_tokens(list(range(len(loaded))))
            roles = {"pad": loaded.pad_token, "unk": loaded.unk_token, "cls": loaded.bos_token, "sep": loaded.eos_token}
            return TokenizerSpec(
                "speech2text", vocabulary, sentencepiece=model, special_tokens=roles, decoder_start=ends, stop_ids=ends
            )
        backend = loaded.backend_tokenizer
    except Exception as error:  # transformers raises whatever its file and model code meets.
        raise InputError(f"{name}: its tokenizer cannot be loaded: {str(error).strip()[:200]}") from error
    backend.no_truncation()
    backend.no_padding()
    if loaded(PROBE, verbose=False).input_ids != backend.encode(PROBE).ids:
        raise InputError(f"{name}: its tokenizer_class {type(loaded).__name__} has rules that cannot be imported")
    if read_sentence_config(folder).get("do_lower_case"):
        _lower_case_first(backend)
    named = {key: str(token) for key in _NAMED_TOKENS if (token := getattr(loaded, key))}
    generation = read_optional_object(folder / "config.json") | read_optional_object(folder / "generation_config.json")
    start = [generation.get(key) for key in ("decoder_start_token_id", "forced_bos_token_id")]
    stops = generation.get("eos_token_id")
    if stops is None:
        stops = []
    return TokenizerSpec(
        "hfpretrained",
        huggingface=backend.to_str(),
        special_tokens=roles_of(named),
        decoder_start=[number for number in start if number is not None],
        stop_ids=stops if isinstance(stops, list) else [stops],
        huggingface_config=named | _settings_of(loaded, folder),
    )


def roles_of(named: Mapping[str, str]) -> dict[str, str]:
    """Return the special tokens by our roles, given them by transformers' keys, such as `bos_token`."""
    stand_ins = {"cls": ("cls", "bos", "pad", "eos"), "sep": ("sep", "eos")}
    roles = {}
    for role in ("pad", "unk", "cls", "sep", "mask"):
        if found := [named[key] for own in stand_ins.get(role, [role]) if (key := f"{own}_token") in named]:
            roles[role] = found[0]
    return roles


def probe_text(backend: Any) -> str:
    """Return a text that yields a token. A BPE with no UNK drops what it lacks, and that may be any letter."""
    words = (token for number in range(backend.get_vocab_size()) if (token := backend.id_to_token(number)))
    return next((text for text in chain("a", words) if backend.encode(text, add_special_tokens=False).ids), "a")


def read_sentence_config(folder: Path) -> dict[str, Any]:
    """Return the settings of a sentence-transformers folder's first module, under any name that their file has had."""
    kinds = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
    configs = (read_optional_object(folder / f"sentence_{kind}_config.json") for kind in kinds)
    return next(filter(None, configs), {})


def _lower_case_first(backend: Any) -> None:
    from tokenizers import normalizers

    own = backend.normalizer
    if own is None:
        backend.normalizer = normalizers.Lowercase()
    elif own.normalize_str("A") != own.normalize_str("a"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), own])


def _settings_of(loaded: Any, folder: Path) -> dict[str, Any]:
    """Return the keys of the tokenizer's config that act outside its backend; transformers builds the rest into it."""
    settings = {key: value for key in _KEPT_FOR_EXPORT if (value := getattr(loaded, key, None))}
    if loaded.truncation_side == "left":
        settings["truncation_side"] = "left"
    if getattr(loaded, _CLEAN_UP, False) and type(loaded.backend_tokenizer.model).__name__ != "BPE":
        settings[_CLEAN_UP] = True
    # Without token types from its tokenizer, a model that has them takes a pair as one segment.
    model_has_types = read_optional_object(folder / "config.json").get("type_vocab_size") not in (None, 0, 1)
    if model_has_types and "token_type_ids" not in loaded.model_input_names:
        settings["model_input_names"] = list(loaded.model_input_names)
    return settings
