"""T5's denoising: each masked run becomes one sentinel, and the decoder spells the runs out."""

import logging

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.config import DataConfig
from tencentpretrain.data.example import Answers, Example, join, seq2seq_example
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.errors import InputError
from tencentpretrain.objectives.base import Recipe
from tencentpretrain.objectives.mlm import MlmDataLoader, MlmDataset

logger = logging.getLogger(__name__)


class T5Dataset(MlmDataset):
    """Stores the same pieces as `mlm`, but needs sentinels instead of MASK."""

    special_tokens = ("cls", "sep", "sentinel")
    settings = ("full_sentences", *MASKING_SETTINGS)

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        tokenizer = recipe.tokenizer
        if tokenizer.find_special("sentinel") is None:
            raise InputError(
                f"{tokenizer.source}: lacks {tokenizer.spec.special_tokens['sentinel']}, the first of the sentinels "
                "that t5 needs; see build_vocab.py --sentinels_num, or sentinel_token in --special_tokens_map"
            )
        super().check(recipe)
        count = len(tokenizer.sentinels)
        most = round(max(recipe.config.mask_prob, DataConfig.mask_prob) * recipe.config.seq_length)
        if count <= most:
            message = "%s: has %d sentinels, so the last is repeated in rows of up to %d spans"
            logger.warning(message, tokenizer.source, count, most)


class T5DataLoader(MlmDataLoader):
    """Moves the chosen runs of a piece to the target, and leaves a sentinel for each."""

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        (ids,) = items
        positions, _ = self.mask.choose(ids, rng)
        return self.from_masked(ids, Answers(positions, ids[positions]))

    def from_masked(self, ids: Ints, originals: Answers) -> Example:
        positions, ladder = originals.positions, self.recipe.tokenizer.sentinels
        starts_run = np.diff(positions, prepend=-2) > 1
        sentinels = np.array([ladder[min(run, len(ladder) - 1)] for run in range(starts_run.sum() + 1)])
        source = ids.copy()
        source[positions[starts_run]] = sentinels[:-1]
        runs = np.insert(originals.values, np.flatnonzero(starts_run), sentinels[:-1])
        target = join(self.decoder_opening, runs, sentinels[-1], self.sep)
        return seq2seq_example(np.delete(source, positions[~starts_run]), target)
