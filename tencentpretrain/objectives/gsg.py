"""Gap-sentence generation, as in Pegasus: whole sentences are masked, and the decoder writes them."""

import functools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from tencentpretrain.data.corpus import DOCUMENTS
from tencentpretrain.objectives.base import DatasetBuilder, Items, Line

_SELECTED_SHARE = 0.3


class GsgDataset(DatasetBuilder):
    """Where a document is cut depends on which sentences are selected, so a random selection is made here."""

    format = DOCUMENTS
    special_tokens = ("cls", "sep", "mask")
    settings = ("tgt_seq_length", "sentence_selection_strategy")

    @property
    def draws_at_random(self) -> bool:
        return self.config.sentence_selection_strategy == "random"

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.preprocessing.seed)

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        limit = min(self.config.seq_length, self.config.tgt_seq_length) - 2
        document = [line.ids["text"] for line in lines]
        sentences = [sentence for sentence in document if len(sentence) < limit]
        count = round(_SELECTED_SHARE * len(sentences))
        selections: list[Collection[int]] = [range(count)]
        if self.draws_at_random and count:
            repeats = range(self.preprocessing.dup_factor)
            selections = [set(self._rng.permutation(len(sentences) - 1)[:count].tolist()) for _ in repeats]
        used: set[int] = set()
        for selected in selections:
            for members in self._cut(sentences, selected):
                mask = [self.recipe.tokenizer.special("mask")]
                source = [token for at in members for token in (mask if at in selected else sentences[at])]
                target = [token for at in members if at in selected for token in sentences[at]]
                if target:
                    used.update(members)
                    yield [[*self.opening, *source, self.sep], [*self.decoder_opening, *target, self.sep]]
        self.tally.dropped += len(document) - len(used)

    def _cut(self, sentences: Items, selected: Collection[int]) -> Iterator[range]:
        """Yield runs of sentences whose source and target both fit."""
        start = source = target = 0
        for at, sentence in enumerate(sentences):
            more_source, more_target = (1, len(sentence)) if at in selected else (len(sentence), 0)
            source, target = source + more_source, target + more_target
            if source >= self.config.seq_length - 2 or target >= self.config.tgt_seq_length - 2:
                yield range(start, at)
                start, source, target = at, more_source, more_target
        yield range(start, len(sentences))
