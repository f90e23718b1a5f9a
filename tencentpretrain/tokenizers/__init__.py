"""Tokenizers. Each is a pure function of its spec, which datasets and checkpoints carry with them."""

from tencentpretrain.tokenizers.base import Tokenizer, TokenizerSpec
from tencentpretrain.tokenizers.loading import load_tokenizer, restore_tokenizer, str2tokenizer

__all__ = ["Tokenizer", "TokenizerSpec", "load_tokenizer", "restore_tokenizer", "str2tokenizer"]
