"""Writing a text for an input, with an encoder-decoder."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from torch import nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.tasks import TextToTextConfig
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.data.example import Example, Text, join, seq2seq_example
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.generation import Request, generate
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_target_tokenizer
from tencentpretrain.model import Model
from tencentpretrain.tasks.base import Cells, Item, Result, Task
from tencentpretrain.tasks.class_scores import accuracy
from tencentpretrain.tokenizers.word_piece import has_ideographs

logger = logging.getLogger(__name__)


class TextToTextTask(Task):
    """Learns to write each row's label from its text or pair."""

    name = "text2text"
    target = "lm"
    metric = "em"
    other_metrics: tuple[str, ...] = ("acc", "bleu")
    optional_inputs: ClassVar[tuple[str, ...]] = ("text_b",)
    scorer = "sacrebleu"
    has_general_head = True

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        if self.source.described.decoder is None:
            raise InputError(f"{self.name} needs a model with a decoder")
        self.tgt_tokenizer = choose_target_tokenizer(self.settings, [source.stored], self.tokenizer)
        self.tgt_seq_length = self.group(TextToTextConfig).tgt_seq_length

    def restore(self) -> None:
        """Check nothing, since a model that was only pre-trained writes too."""

    def about(self) -> CheckpointAbout:
        about = super().about()
        about["settings"]["tgt_seq_length"] = self.tgt_seq_length
        return about | ({} if self.tgt_tokenizer is self.tokenizer else {"tgt_tokenizer": self.tgt_tokenizer.to_dict()})

    def model_config(self, **decided: Any) -> ModelConfig:
        own = None if self.tgt_tokenizer is self.tokenizer else self.tgt_tokenizer
        config = super().model_config(decoder=self.source.described.decoder, tgt_tokenizer=own, **decided)
        config.check_length(self.tgt_seq_length, "tgt_seq_length")
        return config

    def encode(self, cells: Cells, tally: Tally) -> Item:
        source, was_cut = self.frame((cells[column] for column in ("text_a", "text_b") if column in cells), tally)
        target, was_target_cut = self.target_ids(cells)
        tally.truncated += was_cut or was_target_cut
        return Item(cells, [self.example(Text(source.ids), target)])

    def target_ids(self, cells: Cells) -> tuple[list[int] | None, bool]:
        """Return the ids of the row's target, or None if it has none, and whether tgt_seq_length cut them."""
        if self.label_column not in cells:
            return None, False
        tokenizer = self.tgt_tokenizer
        ids = [*tokenizer.decoder_opening, *tokenizer.encode(cells[self.label_column]), tokenizer.special("sep")]
        return ids[: self.tgt_seq_length + 1], len(ids) > self.tgt_seq_length + 1

    def example(self, source: Text, target: list[int] | None) -> Example:
        """Make an example to train on or, without a target, to write from."""
        return Example({"src": source}, {}) if target is None else seq2seq_example(source, join(target))

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        tokenizer = self.tgt_tokenizer
        start = tokenizer.spec.decoder_start or tokenizer.decoder_opening
        stops = tokenizer.spec.stop_ids or [tokenizer.special("sep")]
        limit = max(1, self.tgt_seq_length + 1 - len(start))
        requests = [Request(start, limit, example.texts("src")[0]) for example in examples]
        search = SamplingConfig(greedy=True, beam_width=self.group(TextToTextConfig).beam_width)
        # An engine's wrapper has nothing to add here.
        written = generate(cast(Model, getattr(model, "module", model)), requests, search, stops, self.banned)
        return [ids[:-1] if ids[-1] in stops else ids for ids in written]

    def banned(self, written: int) -> list[int]:
        """Return the tokens that may not come next once `written` tokens are written."""
        return []

    def decode(self, result: Result) -> str:
        (ids,), tokenizer = result.outputs, self.tgt_tokenizer
        if self.is_original:
            return "".join(tokenizer.tokens[number] for number in ids)
        return tokenizer.readable(number for number in ids if number < len(tokenizer)).strip()

    def pairs(self, results: Sequence[Result]) -> tuple[list[str], list[str]]:
        """Return the predictions, and the references in the tokenizer's case and spacing unless that loses words."""
        tokenizer, references = self.tgt_tokenizer, []
        for result in results:
            ids = tokenizer.encode(text := result.item.cells[self.label_column])
            references.append((text if tokenizer.find_special("unk") in ids else tokenizer.readable(ids)).strip())
        return list(map(self.decode, results)), references

    def score(self, results: Sequence[Result]) -> Metrics:
        predictions, references = self.pairs(results)
        words = "zh" if any(map(has_ideographs, references)) else "13a"
        bleu = self.library.BLEU(tokenize=words, force=True).corpus_score(predictions, [references]).score / 100
        logger.info("BLEU: %.4f", bleu)
        exact = accuracy([one == other for one, other in zip(predictions, references, strict=True)])["acc"]
        return {"em": exact, "acc": exact, "bleu": bleu}
