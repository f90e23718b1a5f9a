"""Supervised fine-tuning of a language model on instructions."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import CorpusFormat
from tencentpretrain.data.example import Example, join
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import DatasetBuilder, Items, Line
from tencentpretrain.objectives.lm import LmTrainer, NextTokenLoader, next_token_example

_KEYS = ("instruction", "input", "output")


class SftDataset(DatasetBuilder):
    """Stores a prompt and as much of its output as fits, and drops a row that keeps no token of its output."""

    format = CorpusFormat(
        "JSON Lines with instruction, input and output keys", _KEYS, _KEYS, json_only=True, expected=("output",)
    )
    settings = ("unescape_newlines",)

    def encode(self, texts: dict[str, str]) -> dict[str, list[int]]:
        if self.config.unescape_newlines:
            texts = {key: text.replace("\\n", "\n") for key, text in texts.items()}
        instruction, given, output = (texts.get(key, "") for key in _KEYS)
        if instruction[-1:].strip() and given[:1].strip():
            instruction += " "  # Their words would run together.
        prompt, tokenizer = instruction + given, self.recipe.tokenizer
        answer = tokenizer.encode_continuation(prompt, output) if output.strip() else []
        return {"prompt": tokenizer.encode(prompt), "output": answer}

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for line in lines:
            prompt = [*self.opening, *line.ids["prompt"]] or [self.cls]
            if len(prompt) >= self.config.seq_length or not line.ids["output"]:
                self.tally.dropped += 1
            else:
                yield [prompt, self.cut([*line.ids["output"], self.sep], self.config.seq_length - len(prompt))]


class SftDataLoader(NextTokenLoader):
    """Joins prompt and output in one row. With `prefix_lm_loss`, only the output is labelled."""

    record_shapes = ("XL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        return self._example(join(*items), len(items[0]))

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        row, (prompt_length, length) = record
        if not 0 < prompt_length <= length:
            raise ValueError("not a prompt and its output")
        return self._example(self.record_ids(row, length), prompt_length)

    def _example(self, ids: Ints, prompt_length: int) -> Example:
        # The second segment begins at the position that predicts the first token of the output.
        turn = prompt_length - 1
        return next_token_example(ids, turn, turn if self.recipe.prefix_lm_loss else 0)


class SftTrainer(LmTrainer):
    """Trains a language model that may leave the prompt out of its loss."""

    honours_prefix_lm_loss = True
