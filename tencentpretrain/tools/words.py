"""Tools for vocabularies and word tables. They read a checkpoint's tensors, and build no model."""

import dataclasses
import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.checkpoint import Checkpoint, read_checkpoint
from tencentpretrain.checkpoint.weights import write_checkpoint
from tencentpretrain.config import ModelConfig, TokenizerConfig, tools
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.inference.stored_model import read_lines
from tencentpretrain.loading.tokenizer import choose_tokenizer
from tencentpretrain.tokenizers import Tokenizer, load_tokenizer, restore_tokenizer, str2tokenizer
from tencentpretrain.tokenizers.json_file import is_tokenizer_json
from tencentpretrain.tokenizers.vocabulary import read_vocabulary

logger = logging.getLogger(__name__)

_WORD_TABLE = "embedding.word.embedding.weight"
_OF_THE_SOURCE_SIDE = ("embedding.word.", "target.mlm.linear_2.")
_OF_THE_TARGET_SIDE = ("tgt_embedding.word.", "target.lm.output_layer.", "target.bilm.output_layer.")


def diff_vocab(settings: Settings) -> None:
    """Print how many tokens two vocabularies have, alone and in common."""
    config = settings.build(tools.DiffVocabConfig)
    first, second = set(read_tokens(config.vocab_1)), set(read_tokens(config.vocab_2))
    sets = {"vocab_1": first, "vocab_2": second, "vocab_1 - vocab_2": first - second}
    for name, tokens in (sets | {"vocab_2 - vocab_1": second - first, "vocab_1 & vocab_2": first & second}).items():
        print(f"{name}: {len(tokens)}")


def extract_embeddings(settings: Settings) -> None:
    """Write a checkpoint's word table in word2vec's text format."""
    path = settings.build(tools.EmbeddingsConfig).word_embedding_path
    tokenizer, table = _word_table(settings)
    with write_atomically(path) as file:
        file.write(f"{len(table)} {table.shape[1]}\n".encode())
        for token, vector in zip(tokenizer.tokens, table.numpy(), strict=True):
            # The format has no way to hold white space in a token.
            spelled = "".join(f"\\u{ord(char):04x}" if char.isspace() else char for char in token) or "\\u0000"
            file.write(f"{spelled} {' '.join(map(str, vector))}\n".encode())


def topn_words_indep(settings: Settings) -> None:
    """Print the nearest rows of the word table for the first word of each line."""
    tokenizer, table = _word_table(settings)
    config = settings.build(tools.NeighboursConfig)
    for place, line in read_lines(config.test_path, settings, has_columns=True):
        word = line.split()[0]
        if (own := tokenizer.find_word(word)) is None:
            logger.warning("%s: %r is not in the vocabulary", place, word)
            continue
        others = [other for other in range(len(table)) if other != own]
        print_neighbours(word, table[own], table[others], [tokenizer.tokens[other] for other in others], config.topn)


def print_neighbours(word: str, vector: Tensor, others: Tensor, names: Sequence[str], count: int) -> None:
    """Print the `count` names whose rows of `others` have the highest cosine with `vector`."""
    print(f"Target word: {word}")
    cosines, best = F.cosine_similarity(vector[None], others).topk(min(count, len(others)))
    for cosine, number in zip(cosines.tolist(), best.tolist(), strict=True):
        print(f"{names[number]}\t{cosine:.4f}")
    print()


def dynamic_vocab_adapter(settings: Settings) -> None:
    """Move each token's rows to its id in a new vocabulary."""
    config = settings.build(tools.AdaptVocabConfig)
    checkpoint = read_checkpoint(config.old_model_path)
    about = checkpoint.about.copy()
    old = restore_tokenizer(about["tokenizer"], checkpoint.path) if "tokenizer" in about else None
    stored_tokens = old.tokens if old else ()
    old_tokens = read_tokens(config.old_vocab_path) if config.old_vocab_path else stored_tokens
    if not old_tokens or (old and list(old.tokens) != list(old_tokens)):
        raise InputError(f"{checkpoint.path}: --old_vocab_path must name the vocabulary that it was trained with")
    if old:
        old_tokens = old_tokens[: about["config"].get("vocab_size")]  # A published model may have no rows for the last.
    rows = len(_table_of(checkpoint, len(old_tokens)))
    new_tokens, old_ids = read_tokens(config.new_vocab_path), {token: at for at, token in enumerate(old_tokens)}
    sources = torch.tensor([old_ids.get(token, -1) for token in new_tokens])
    tensors, is_new = dict(checkpoint.tensors), sources < 0
    prefixes = _OF_THE_SOURCE_SIDE if "tgt_tokenizer" in about else _OF_THE_SOURCE_SIDE + _OF_THE_TARGET_SIDE
    for name, tensor in checkpoint.tensors.items():
        if name.startswith(prefixes) and len(tensor) >= rows:
            torch.manual_seed(config.seed)  # Tied tables stay equal.
            tensors[name] = tensor.float()[sources]
            tensors[name][is_new] = torch.randn_like(tensors[name][is_new]) * ModelConfig.init_method_std
    if about:
        new = _tokenizer_like(old, config.new_vocab_path)
        about["tokenizer"] = new.to_dict()
        about.pop("token_ids", None)  # These two hold ids of the old vocabulary.
        about.pop("generation", None)
        about["config"] = about["config"] | {"vocab_size": len(new), "pad_id": new.pad_id}
    write_checkpoint(config.new_model_path, tensors, about)
    logger.info("Wrote %s: %d tokens kept, %d new", config.new_model_path, (~is_new).sum(), is_new.sum())


def read_tokens(path: str) -> Sequence[str]:
    """Return the tokens of a vocabulary file or of a Hugging Face tokenizer, in the order of their ids."""
    return load_tokenizer(TokenizerConfig(vocab_path=path)).tokens if _is_whole(path) else read_vocabulary(path)


def _is_whole(path: str) -> bool:
    """Tell a tokenizer that has its own rules from a list of tokens."""
    return is_huggingface(path) or is_tokenizer_json(path)


def _tokenizer_like(old: Tokenizer | None, path: str) -> Tokenizer:
    """Load the new vocabulary, with the old way of splitting text where that can take it."""
    if old and not _is_whole(path):
        if old.spec.vocabulary is not None:
            return str2tokenizer[old.spec.kind](dataclasses.replace(old.spec, vocabulary=read_vocabulary(path)), path)
        if not any(token.startswith("##") for token in old.tokens if token.strip("#")):
            raise InputError(f"{path}: a list of tokens cannot replace this model's tokenizer; name a tokenizer.json")
    keeps_case = old is not None and old.encode("A") != old.encode("a")
    return load_tokenizer(TokenizerConfig(vocab_path=path, do_lower_case="false" if keeps_case else "true"))


def _word_table(settings: Settings) -> tuple[Tokenizer, Tensor]:
    checkpoint = read_checkpoint(settings.build(tools.WordTableConfig).load_model_path)
    tokenizer = choose_tokenizer(settings, [(checkpoint.path, checkpoint.about)])
    settings.log_needless()
    return tokenizer, _table_of(checkpoint, len(tokenizer))


def _table_of(checkpoint: Checkpoint, vocab_size: int) -> Tensor:
    table = checkpoint.tensors.get(_WORD_TABLE)
    if table is None:
        raise InputError(f"{checkpoint.path}: has no word table ({_WORD_TABLE})")
    rows = len(table)
    # Only a checkpoint that knows its tokenizer can vouch for spare rows.
    if rows < vocab_size or (rows > vocab_size and "tokenizer" not in checkpoint.about):
        raise InputError(f"{checkpoint.path}: has {rows} word vectors, but the vocabulary has {vocab_size} tokens")
    return table[:vocab_size].float()
