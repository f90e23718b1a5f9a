"""Classification by filling in a blank: the masked language model's word for it names the class."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tencentpretrain.batch import Batch, Terms
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config.bundled import MODELS_FOLDER
from tencentpretrain.config.tasks import PromptConfig
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.records import Record
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.json_text import read_object
from tencentpretrain.layers.cross_entropy import cross_entropy
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks.base import Cells, Item, Table
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.tokenizers.base import first_share

_SLOTS = {"[TEXT_A]": "text_a", "[TEXT_B]": "text_b"}


class PromptTask(ClassifierTask):
    """Picks the answer word that best fills the template's blank. Classes follow the words' ids, as in the original."""

    name = "classifier_prompt"
    target = "mlm"
    has_general_head = True

    def __init__(self, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        prompt = self._find_prompt()
        self._prompt, template = prompt.value, prompt.key("template").text()
        if template.count("[ANS]") != 1 or template.count("[TEXT_A]") != 1 or template.count("[TEXT_B]") > 1:
            raise InputError(
                f"{prompt.place}: the template needs [TEXT_A] and [ANS], once each, and may have one [TEXT_B]"
            )
        # In a vocabulary that marks the starts of words, the space belongs to the answer.
        self._parts = re.split(r"(\[TEXT_[AB]\]|\[ANS\])", re.sub(r" +\[ANS\]", "[ANS]", template))
        self.columns = {column: True for slot, column in _SLOTS.items() if slot in template}
        words = prompt.key("answer_words")
        names = words.value if isinstance(words.value, dict) else ()
        ids = {label: self._word_id(words.key(label)) for label in names}
        if len(set(ids.values())) < max(2, len(ids)):
            raise InputError(f"{words.place}: must map two labels or more, each to a different word")
        self.labels, self._word_ids = LabelSet(sorted(ids, key=ids.__getitem__)), sorted(ids.values())

    def learn(self, tables: dict[str, Table]) -> None:
        """Take nothing from the rows, since the prompt names the columns and the labels."""

    def restore(self) -> None:
        """Check nothing, since a model that was only pre-trained answers too."""

    def about(self) -> CheckpointAbout:
        return super().about() | {"prompt": self._prompt}

    def encode(self, cells: Cells, tally: Tally) -> Item:
        mask, sep = self.tokenizer.special("mask"), self.tokenizer.special("sep")
        texts = {slot: self.tokenize(cells[_SLOTS[slot]], tally) for slot in self._parts if slot in _SLOTS}
        fixed = {part: self.tokenizer.encode_part(part) for part in self._parts if part not in _SLOTS}
        fixed["[ANS]"] = [mask]
        frame = len(self.tokenizer.opening) + len(texts) + sum(len(fixed.get(part, ())) for part in self._parts)
        if (room := self.seq_length - frame) < 1:
            raise InputError(f"the template leaves no room within seq_length {self.seq_length}")
        tally.truncated += sum(map(len, texts.values())) > room
        if len(texts) > 1:
            first, second = texts["[TEXT_A]"], texts["[TEXT_B]"]
            texts["[TEXT_A]"] = first[: first_share(len(first), len(second), room)]
        for slot in sorted(texts):
            texts[slot] = texts[slot][:room]
            room -= len(texts[slot])
        if len(texts) > 1:
            texts["[TEXT_A]"].append(sep)
        parts = [self.tokenizer.opening, *((texts | fixed)[part] for part in self._parts), [sep]]
        place = sum(map(len, parts[: 1 + self._parts.index("[ANS]")]))
        label = self.labels.number(cells["label"]) if "label" in cells else 0
        return Item(cells, [Example({"src": Text(join(*parts))}, {"mlm": Answers.from_position(place, [label])})])

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        logits = model(batch, predict=True)["mlm"].float()
        # As in the original, every other word's logit counts as 0. One column stands for them all.
        others = logits.new_full((len(logits), 1), math.log(logits.shape[1] - len(self._word_ids)))
        answers, gold = logits[:, self._word_ids], batch.labels["mlm"].values
        term = cross_entropy(torch.cat([answers, others], dim=1), gold)
        return {"mlm": term._replace(correct=(answers.argmax(1) == gold).sum())}

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        return self.logits(model, batch)["mlm"][:, self._word_ids].unbind()

    def _find_prompt(self) -> Record:
        settings = self.settings
        if "prompt" in self.source.about and not (settings.is_given("prompt_path") or settings.is_given("prompt_id")):
            return Record(f"{self.source.stored[0]}: prompt", self.source.about["prompt"])
        chosen = self.group(PromptConfig)
        path, name = Path(chosen.prompt_path), chosen.prompt_id
        is_bundled = str(path) == PromptConfig.prompt_path and not path.exists()
        prompts = read_object(MODELS_FOLDER / path.name if is_bundled else path)
        if name not in prompts:
            raise InputError(f"{path}: has no prompt {name!r}{suggest(name, prompts)}")
        return Record(f"{path}: {name}", prompts[name])

    def _word_id(self, word: Record) -> int:
        if (number := self.tokenizer.find_word(word.text())) is None:
            raise InputError(f"{word.place}: {word.text()!r} is not one token of the vocabulary")
        return number
