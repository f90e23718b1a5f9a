"""Teaching a language model to converse."""

import dataclasses
import datetime
import logging
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, ClassVar

import numpy as np
from torch import nn

from tencentpretrain.batch import Batch, Metrics
from tencentpretrain.chat.chatml import stopping_at_turns
from tencentpretrain.chat.messages import CONVERSATION_COLUMNS, NESTED_COLUMNS, Conversation, conversation_of
from tencentpretrain.chat.template import ChatTemplate, Transcript
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.chat import ChatConfig
from tencentpretrain.config.settings import Source
from tencentpretrain.data.example import Answers, Example, Text, draw, join
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.loading.chat import choose_template, stopping_about
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets.preference import answer_losses
from tencentpretrain.tasks.base import Cells, Item, Result, Table, Task

logger = logging.getLogger(__name__)

_SCORED_BUDGETS = 4  # Without gradients, a batch may be this many times as large.


class ChatTask(Task):
    """Learns the assistant's turns, each with its end marker. A row's output is the loss of each of its answers."""

    name = "chat"
    target = "lm"
    metric = "loss"
    lower_is_better = True
    other_metrics: tuple[str, ...] = ("perplexity",)
    has_general_head = True
    inputs: ClassVar[tuple[str, ...]] = ()

    def __init__(self, source: ModelSource, training: bool) -> None:
        settings, model = source.settings, source.described
        if model.mask != "causal" or model.encoder != "transformer" or model.decoder:
            raise InputError(f"{self.name} needs a causal language model in --pretrained_model_path")
        if not source.is_resumed:  # What the starting model was trained with says nothing about these rows.
            settings.add(Source.DERIVED, {"seq_length": model.max_seq_length}, "")
        if settings.is_given("batch_size"):
            settings.add(Source.DERIVED, {"batch_tokens": None}, "")
        super().__init__(source, training)
        config = self.group(ChatConfig)
        self.batch_tokens = config.batch_tokens
        if self.batch_tokens:
            settings.mark_needless(["batch_size"], "--batch_tokens fills the batches")
        began = source.about.get("began_on") if source.is_resumed else None
        self._began = datetime.date.fromisoformat(began) if began else datetime.date.today()
        self.template = ChatTemplate(choose_template(source, self.tokenizer, config.chat_template_path), self._began)
        try:
            self.tokenizer = stopping_at_turns(self.template)
        except InputError as error:
            raise InputError(f"{config.chat_template_path or self.tokenizer.source}: {error}") from error
        if self.template.end_marker is None:
            logger.warning("The chat template ends an assistant's turn with no special token, so replies may not stop")

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        return read_table(path, [], CONVERSATION_COLUMNS, tally, self.reading, nested=NESTED_COLUMNS)

    def learn(self, tables: dict[str, Table]) -> None:
        """Learn nothing: rows may differ in their layout."""

    def encode(self, cells: Cells, tally: Tally) -> Item:
        conversation = conversation_of(cells)
        whole = self.template.transcripts(conversation)
        kept = self.fitting(whole, tally)
        if kept:
            tally.truncated += any(map(self.is_cut, whole))
        else:
            tally.dropped += 1
        return Item({"opening": opening_of(conversation)}, [example_of(kept)] if kept else [])

    def fitting(self, transcripts: Sequence[Transcript], tally: Tally) -> list[Transcript]:
        """Cut each transcript after its last label within seq_length, and leave out those that keep none."""
        kept = []
        for ids, learned in transcripts:
            tally.count_tokens(ids, None if self._has_no_unknown else self.tokenizer.find_special("unk"))
            if len(labelled := np.flatnonzero(learned[1 : self.seq_length + 1])):
                kept.append(Transcript(ids[: labelled[-1] + 2], learned[: labelled[-1] + 2]))
        return kept

    def is_cut(self, transcript: Transcript) -> bool:
        """Whether a label lies past seq_length."""
        return any(transcript.learned[self.seq_length + 1 :])

    @property
    def _has_no_unknown(self) -> bool:
        """GPT-2 and its kin name their end token as UNK too."""
        roles = self.tokenizer.spec.special_tokens
        return roles["unk"] in (roles["cls"], roles["sep"])

    def adapt_to(self, items: dict[str, list[Item]]) -> None:
        examples = [draw(one, None) for own in items.values() for item in own for one in item.examples]
        self.seq_length = max(len(text.ids) for example in examples for text in example.texts("src"))
        if self.batch_tokens:
            largest = max(example.tokens for example in examples)
            batch_size = max(1, _SCORED_BUDGETS * self.batch_tokens // largest)
            self.running = dataclasses.replace(self.running, batch_size=batch_size)
        logger.info("The longest row has %d tokens", self.seq_length)

    def family(self, cells: Cells) -> Hashable:
        return cells["opening"]

    def model_config(self, **decided: Any) -> ModelConfig:
        config = super().model_config(**decided)
        self.settings.mark_used(["has_lmtarget_bias", "label_smoothing"])
        return config

    def about(self) -> CheckpointAbout:
        about = CheckpointAbout(tokenizer=self.tokenizer.to_dict(), task=self.name, began_on=self._began.isoformat())
        return about | stopping_about(self.source.about, self.tokenizer)

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        lengths = [self.answer_lengths(example) for example in examples]
        in_order = [length for own in lengths for length in own]
        scored = dataclasses.replace(batch, criterion=lambda loss: {"losses": answer_losses(loss, in_order)})
        losses = iter(model(scored)["losses"].tolist())
        return [list(islice(losses, len(own))) for own in lengths]

    def answer_lengths(self, example: Example) -> list[int]:
        """Count the labels of each answer in an example."""
        return [len(example.labels["lm"].values)]

    def decode(self, result: Result) -> list[float]:
        return [loss for output in result.outputs for loss in output]

    def score(self, results: Sequence[Result]) -> Metrics:
        labels = sum(sum(self.answer_lengths(draw(one, None))) for result in results for one in result.item.examples)
        loss = sum(sum(self.decode(result)) for result in results) / labels
        perplexity = math.exp(min(loss, 700))
        logger.info("Loss on the assistant's turns: %.4f, perplexity: %.2f", loss, perplexity)
        return {"loss": loss, "perplexity": perplexity}


def opening_of(conversation: Conversation) -> str:
    """Return the user's first words. Conversations that share them are branches of one, and are held out together."""
    return next((message["content"] for message in conversation.messages if message["role"] == "user"), "")


def example_of(transcripts: Sequence[Transcript]) -> Example:
    """Make an example with a sequence for each transcript, in which each id predicts the next if that is learned."""
    texts: list[Text] = []
    for ids, _ in transcripts:
        alike = takewhile(bool, map(operator.eq, ids[:-1], texts[-1].ids if texts else ()))
        texts.append(Text(join(ids[:-1]), repeated=sum(1 for _ in alike)))
    following = join(*(ids[1:] for ids, _ in transcripts))
    positions = np.flatnonzero(join(*(learned[1:] for _, learned in transcripts)))
    return Example({"src": texts}, {"lm": Answers(positions, following[positions])})
