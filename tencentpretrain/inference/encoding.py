"""Run a stored encoder over texts: sentence vectors and filled-in masks."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from tencentpretrain.config.settings import Source
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.tally import Tally
from tencentpretrain.encoders import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.inference.stored_model import StoredModel


def load_embedder(runner: StoredModel) -> None:
    runner.settings.add(Source.DERIVED, runner.source.about.get("sentence", {}), runner.settings["load_model_path"])
    cast(Encoder, runner.load([], decoder=None).encoder).check_pooling(
        runner.settings["pooling"]
    )  # It refuses dual models.


def embed(runner: StoredModel, texts: Iterable[str], tally: Tally) -> Tensor:
    framed = (frame_text(runner, runner.tokenizer.encode(text), tally) for text in texts)
    batches = runner.batches(Example({"src": Text(join(ids))}, {}) for ids in framed)
    return torch.cat(
        [
            runner.model.pooled(batch.streams["src"], "src", runner.settings["pooling"]).float().cpu()
            for batch in batches
        ]
    )


def fill_mask(runner: StoredModel, text: str, count: int) -> list[tuple[str, float]]:
    """The likeliest tokens for the one mask token that `text` spells, with their probabilities."""
    tokenizer, mask = runner.tokenizer, runner.tokenizer.special("mask")
    before, spelled, after = text.partition(tokenizer.tokens[mask])
    ids = frame_text(runner, [*tokenizer.encode(before.rstrip()), mask, *tokenizer.encode(after)], Tally())
    if not spelled or spelled in after or mask not in ids:
        raise InputError(f"{text[:40]!r} must spell {tokenizer.tokens[mask]} once, within seq_length")
    example = Example({"src": Text(join(ids))}, {"mlm": Answers.from_position(ids.index(mask), [mask])})
    (logits,) = (runner.model(batch, predict=True)["mlm"][0, : len(tokenizer)] for batch in runner.batches([example]))
    chances, best = logits.float().softmax(0).topk(min(count, len(tokenizer)))
    return [
        (tokenizer.decode([number]).strip(), chance)
        for number, chance in zip(best.tolist(), chances.tolist(), strict=True)
    ]


def frame_text(runner: StoredModel, ids: list[int], tally: Tally) -> list[int]:
    framed = runner.tokenizer.frame([ids], runner.settings["seq_length"])
    tally.count_tokens(ids, runner.tokenizer.find_special("unk"))
    tally.read += 1
    tally.truncated += framed.was_cut
    return framed.ids
