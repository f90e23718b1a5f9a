"""Tokenizers that run on the `tokenizers` library: GPT-2's byte-level BPE, and any from Hugging Face."""

from collections.abc import Iterable
from typing import Any

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.tokenizers.base import Tokenizer, TokenizerSpec


class BpeTokenizer(Tokenizer):
    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        import tokenizers

        if not spec.vocabulary or spec.merges is None:
            raise InputError("the bpe tokenizer needs --vocab_path and --merges_path")
        super().__init__(spec, spec.vocabulary, source)
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        merges = [(left, right) for left, right in map(str.split, spec.merges)]
        # The library wants every symbol in its vocabulary. Those that the file lacks are unknown to us.
        symbols = sorted({*byte_level.alphabet(), *map("".join, merges), *(part for pair in merges for part in pair)})
        self._own_ids = [self.ids[symbol] if symbol in self.ids else self.special("unk") for symbol in symbols]
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        self._backend = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
        self._backend.pre_tokenizer = byte_level(add_prefix_space=False)
        self._decoder = tokenizers.decoders.ByteLevel()

    def _encode(self, text: str) -> list[int]:
        return list(map(self._own_ids.__getitem__, _backend_ids(self._backend, text)))

    def decode(self, ids: Iterable[int]) -> str:
        return self._decoder.decode([self.tokens[number] for number in ids])


class HuggingFaceTokenizer(Tokenizer):
    """transformers is needed to read one, but not to restore it from a dataset or checkpoint."""

    def __init__(self, spec: TokenizerSpec, source: str) -> None:
        import tokenizers

        if spec.huggingface is None:
            raise InputError("the hfpretrained tokenizer needs a Hugging Face folder or model name in --vocab_path")
        self._backend = tokenizers.Tokenizer.from_str(spec.huggingface)
        self._backend.encode_special_tokens = True  # That is: encode their spelling as ordinary text.
        by_id = {number: token for token, number in self._backend.get_vocab().items()}
        super().__init__(spec, [by_id.get(number, f"<unused {number}>") for number in range(max(by_id) + 1)], source)

    def _encode(self, text: str) -> list[int]:
        return _backend_ids(self._backend, text)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)


def read_huggingface(name: str) -> tuple[str, dict[str, str]]:
    """The tokenizer.json and the special tokens of a Hugging Face folder or model name."""
    transformers = import_extra("transformers", "transformers", "the hfpretrained tokenizer")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        backend = loaded.backend_tokenizer
    except Exception as error:  # transformers raises whatever its file, network and model code meets.
        raise InputError(f"{name}: no Hugging Face tokenizer could be loaded: {str(error).strip()[:200]}") from error
    backend.no_truncation()
    backend.no_padding()
    specials = {
        "pad": loaded.pad_token,
        "unk": loaded.unk_token,
        "cls": loaded.cls_token or loaded.bos_token or loaded.pad_token,
        "sep": loaded.sep_token or loaded.eos_token,
        "mask": loaded.mask_token,
    }
    return backend.to_str(), {role: str(token) for role, token in specials.items() if token}


def _backend_ids(backend: Any, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids
