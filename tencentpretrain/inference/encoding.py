"""Run a stored encoder: vectors of texts or images, and filled-in masks."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from tencentpretrain.config.settings import Source
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.media.images import image_text
from tencentpretrain.data.sentences import SentenceReader
from tencentpretrain.data.tally import Tally
from tencentpretrain.encoders import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.tokenizers import Tokenizer


def load_embedder(stored: StoredModel) -> None:
    """Load the encoder alone, with the pooling and length that a sentence model states."""
    stored.source.check_sentence_vectors()
    stored.settings.add(Source.DERIVED, stored.source.about.get("sentence", {}), stored.name)
    described = stored.source.described
    model = stored.load(
        ["vector"], reads=[described.input_kind if described.reads_only_patches else "text"], decoder=None
    )
    cast(Encoder, model.encoder).check_pooling(model.config.pooling)  # `load` refuses dual models.


def embed(stored: StoredModel, texts: Iterable[str], tally: Tally) -> Tensor:
    """Return a pooled vector for each text, on the CPU. A sentence model's default prompt comes before each.

    A model of images takes their paths.
    """
    reader = SentenceReader(stored.tokenizer, stored.source.about.get("sentence"))

    def example(text: str) -> Example:
        tally.read += 1
        if stored.model.config.reads_only_patches:
            return Example({"src": image_text(text, stored.model.config, None)}, {})
        framed, was_cut = reader.text(text, stored.config.seq_length, tally)
        tally.truncated += was_cut
        return Example({"src": framed}, {})

    batches = stored.batches(map(example, texts))
    return torch.cat([stored.model(batch, predict=True)["vector"].float().cpu() for batch in batches])


def fill_mask(stored: StoredModel, text: str, count: int) -> list[tuple[str, float]]:
    """Return the likeliest tokens for the one mask token that `text` spells, with their probabilities."""
    tokenizer, mask = stored.tokenizer, stored.tokenizer.special("mask")
    ids = frame_text(stored, encode_with_mask(tokenizer, text), Tally())
    if text.count(tokenizer.tokens[mask]) != 1 or mask not in ids:
        raise InputError(f"{text[:40]!r} must spell {tokenizer.tokens[mask]} once, within seq_length")
    example = Example({"src": Text(join(ids))}, {"mlm": Answers.from_position(ids.index(mask), [mask])})
    (logits,) = (stored.model(batch, predict=True)["mlm"][0, : len(tokenizer)] for batch in stored.batches([example]))
    chances, best = logits.float().softmax(0).topk(min(count, len(tokenizer)))
    words = [tokenizer.decode([number]).strip() for number in best.tolist()]
    return list(zip(words, chances.tolist(), strict=True))


def encode_with_mask(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a text in which the first spelling of the mask token, if there is one, stands for that token."""
    mask = tokenizer.special("mask")
    before, spelled, after = text.partition(tokenizer.tokens[mask])
    ids = tokenizer.encode(before.rstrip())
    return [*ids, mask, *tokenizer.encode_part(after)] if spelled else ids


def frame_text(stored: StoredModel, ids: list[int], tally: Tally) -> list[int]:
    """Put the special tokens around one text, cut it to seq_length, and count it in `tally`."""
    framed = stored.tokenizer.frame([ids], stored.config.seq_length)
    tally.count_tokens(ids, stored.tokenizer.find_special("unk"))
    tally.read += 1
    tally.truncated += framed.was_cut
    return framed.ids
