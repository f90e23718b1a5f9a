"""T5's denoising: each masked run becomes one sentinel, and the decoder spells the runs out."""

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers, Example, join
from tencentpretrain.objectives.mlm import MlmDataLoader, MlmDataset
from tencentpretrain.objectives.mt import seq2seq_example


class T5Dataset(MlmDataset):
    special_tokens = ("cls", "sep", "sentinel")


class T5DataLoader(MlmDataLoader):
    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        (ids,) = items
        positions, _ = self.mask.choose(ids, rng)
        return self.from_masked(ids, Answers(positions, ids[positions]))

    def from_masked(self, ids: Ints, originals: Answers) -> Example:
        positions, tokenizer = originals.positions, self.recipe.tokenizer
        starts_run = np.diff(positions, prepend=-2) > 1
        sentinels = np.minimum(tokenizer.special("sentinel") + np.arange(starts_run.sum() + 1), len(tokenizer) - 1)
        source = ids.copy()
        source[positions[starts_run]] = sentinels[:-1]
        runs = np.insert(originals.values, np.flatnonzero(starts_run), sentinels[:-1])
        return seq2seq_example(np.delete(source, positions[~starts_run]), join(self.cls, runs, sentinels[-1], self.sep))
