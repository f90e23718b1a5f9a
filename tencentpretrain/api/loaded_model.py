"""What `tencentpretrain.load` returns. Each ability builds its model when it is first used, as its command would."""

import functools
import logging
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.api.guard import plain_failures
from tencentpretrain.api.inputs import listed_inputs
from tencentpretrain.chat.messages import Conversation, messages_of, tools_of
from tencentpretrain.commands import COMMANDS
from tencentpretrain.config import groups
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.options import merged_options, options_of
from tencentpretrain.config.retrieval import TowerConfig
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import ClozeConfig, FeaturesConfig, LoadConfig, SamplingConfig, TargetSideConfig
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.inference import encoding
from tencentpretrain.inference.assistant import Assistant
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.inference.sampling import add_stated_sampling
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.inference.text_generator import TextGenerator
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.retrieval.towers import PASSAGE, QUERY, Towers
from tencentpretrain.runtime.plugins import import_plugins
from tencentpretrain.tasks import str2task
from tencentpretrain.tasks.base import Result
from tencentpretrain.tasks.ner import NerTask, as_raw_text
from tencentpretrain.tasks.rows import checked_row, checked_text

logger = logging.getLogger(__name__)

_GENERATING: groups.Kinds = (SamplingConfig, TargetSideConfig, *groups.RUN_MODEL)
_EMBEDDING: groups.Kinds = (FeaturesConfig, *groups.RUN_MODEL)
_PREDICTING = {
    **{name.split()[1]: command.kinds for name, command in COMMANDS.items() if name.startswith("infer ")},
    "simcse": groups.PREDICT,
    "dbqa": COMMANDS["infer classifier"].kinds,
}
_PROBLEMS = {"regression": "regression", "multi_label_classification": "classifier_multi_label"}
_OF_FILES = {
    **dict.fromkeys(("output_prob", "output_logits", "output_offsets"), "call predict(inputs, scores=True)"),
    **dict.fromkeys(("test_path", "prediction_path", "keep_columns", "plain_cells"), "predict returns a list"),
    "output_entities": "call entities(texts)",
}
_BY_INPUT = {"patch": "image_classifier", "masked_patch": "image_classifier", "speech": "speech2text"}


class LoadedModel:
    """A stored model predicts, embeds, generates, converses or fills in masks here, as far as its weights allow."""

    def __init__(self, path: str | os.PathLike[str], task: str | None, flags: Mapping[str, Any]) -> None:
        self.path: str = options_of(LoadConfig)["load_model_path"].check(path)
        self._flags = {**flags, "load_model_path": self.path}
        known = merged_options(sum(_PREDICTING.values(), start=_GENERATING + _EMBEDDING))
        if unknown := [name for name in flags if name not in known and name != "plugins"]:
            raise InputError(f"unknown keyword {unknown[0]!r}{suggest(unknown[0], known)}")
        import_plugins(ProcessConfig(plugins=flags.get("plugins", ())).plugins)
        source = ModelSource.trained(self._settings(groups.RUN_MODEL), "load_model_path")
        self._is_dual, self._reads_images = source.described.encoder == "dual", source.described.reads_only_patches
        for name in filter(flags.get, _OF_FILES):
            logger.warning("%s is needless: it shapes a file of predictions; %s", name, _OF_FILES[name])
        self.task: str | None = task or _task_of(source)
        """What `predict` does, if anything."""

    @property
    @plain_failures()
    def labels(self) -> list[Any] | None:
        """The labels in the order of the model's outputs; None for a task without any, or a model without a task."""
        return self._predictor.task.label_names if self._predicts else None

    @plain_failures()
    def predict(self, inputs: Iterable[Any], scores: bool = False) -> list[Any]:
        """Return a prediction per input: a text or a path, a tuple of the task's columns, a dict or a frame's row.

        With `scores`, a classifier gives a dict from each label to its probability, and a reader its answer's place.
        """
        task = self._predictor.task
        return list(map(task.decode_with_scores if scores else task.decode, self._results(self._rows(inputs))))

    @plain_failures()
    def entities(self, texts: Iterable[Any]) -> list[list[dict[str, Any]]]:
        """Return the entities of each raw text, as dicts with `start`, `end`, `label`, `score` and `text`."""
        if not self._predicts or not isinstance(task := self._predictor.task, NerTask):
            raise InputError(f"{self.path}: is no tagger, so it finds no entities")
        rows = [TableRow(place, as_raw_text(cells)) for place, cells in self._rows(texts)]
        return list(map(task.entities, self._results(rows)))

    @plain_failures()
    def embed(self, texts: Iterable[str | tuple[str, str]], passages: bool = False) -> Tensor:
        """Return vectors [texts, width]. A retriever embeds queries, or `passages`: texts or (title, text) pairs.

        A model of images takes their paths.
        """
        column = "path" if self._reads_images else "text"
        given, tally = listed_inputs(texts, [column], ["title"] if passages else [], self._reading), Tally()
        if not given:
            raise InputError("there is no text to embed")
        texts = [(one.get("title", ""), one[column]) if isinstance(one, dict) else one for one in given]
        both = [text if isinstance(text, tuple | list) and len(text) == 2 else ("", text) for text in texts]
        pairs = [(checked_text(title, at), checked_text(text, at)) for at, (title, text) in enumerate(both)]
        if self._is_dual or passages:
            vectors = self._towers.vectors(pairs, PASSAGE if passages else QUERY, tally)
        else:
            vectors = encoding.embed(self._embedder, (" ".join(filter(None, pair)) for pair in pairs), tally)
            if self._embedder.settings.build(FeaturesConfig).normalize:
                vectors = F.normalize(vectors)
        _warn_of_cuts(tally)
        return vectors

    @plain_failures()
    def generate(self, prompts: Iterable[str], **sampling: Any) -> list[str]:
        """Write a text per prompt; a language model's begins with it. Keywords are generate_lm.py's sampling flags."""
        is_limited = "seq_length" in self._flags or "tgt_seq_length" in self._flags
        config = self._sampling(sampling, self._generator.stated_sampling, is_limited)
        given = listed_inputs(prompts, ["text"], [], self._reading)
        texts = (one["text"] if isinstance(one, dict) else one for one in given)
        placed = ((f"prompt {at}", checked_text(text, at)) for at, text in enumerate(texts))
        return list(self._generator.write(placed, config))

    @plain_failures()
    def chat(self, messages: str | Sequence[Mapping[str, Any]], tools: Sequence[Any] = (), **sampling: Any) -> str:
        """Return the reply to a conversation, or to one text. Keywords are generate_lm.py's sampling flags."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        conversation = Conversation(messages_of(turns), tools_of(tools))
        if not conversation.messages or conversation.messages[-1]["role"] == "assistant":
            raise InputError("messages must end with a turn for the assistant to answer")
        return self._assistant.reply(conversation, self._sampling(sampling, self._assistant.stated_sampling))

    @plain_failures()
    def fill_mask(self, text: str, topn: int = 5) -> list[tuple[str, float]]:
        """Return the likeliest tokens for the mask token that `text` spells, with their probabilities."""
        count = ClozeConfig(topn=operator.index(topn) if isinstance(topn, Integral) else topn).topn
        return encoding.fill_mask(self._masked_model, checked_text(text, 0), count)

    def _rows(self, inputs: Iterable[Any]) -> list[TableRow]:
        task = self._predictor.task
        required, _ = task.input_columns()
        optional = [name for name in task.optional_inputs if name not in required]
        given = listed_inputs(inputs, required, optional, task.reading, task.column_names)
        return [checked_row(task, one, number) for number, one in enumerate(given)]

    def _results(self, rows: list[TableRow]) -> Iterator[Result]:
        tally = Tally()
        yield from self._predictor.results(self._predictor.task.items(rows, tally))
        _warn_of_cuts(tally)

    @property
    def _predicts(self) -> bool:
        return self.task in _PREDICTING.keys() & str2task.keys()

    @functools.cached_property
    def _predictor(self) -> Predictor:
        if self.task is None or not self._predicts:
            advice = "fine-tune it, or name its task= in load"
            raise InputError(f"{self.path}: is no model of a task that predicts; {advice}")
        source = ModelSource.trained(self._settings(_PREDICTING[self.task]), "load_model_path")
        return Predictor(str2task[self.task], source)

    @functools.cached_property
    def _embedder(self) -> StoredModel:
        stored = StoredModel(self._settings(_EMBEDDING))
        encoding.load_embedder(stored)
        return stored

    @functools.cached_property
    def _towers(self) -> Towers:
        return Towers(self._settings((TowerConfig, *groups.RUN_MODEL)), for_search=False)

    @functools.cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(StoredModel(self._settings(_GENERATING)))

    @functools.cached_property
    def _assistant(self) -> Assistant:
        return Assistant(StoredModel(self._settings(groups.RUN_MODEL)))

    @functools.cached_property
    def _masked_model(self) -> StoredModel:
        stored = StoredModel(self._settings(groups.RUN_MODEL))
        stored.load(["mlm"])
        return stored

    @property
    def _reading(self) -> ReadingConfig:
        return self._settings((ReadingConfig,)).build(ReadingConfig)

    def _sampling(
        self, keywords: Mapping[str, Any], stated: Mapping[str, Any], is_limited: bool = False
    ) -> SamplingConfig:
        settings = Settings((SamplingConfig,), {**self._own_flags((SamplingConfig,)), **keywords})
        add_stated_sampling(settings, stated, self.path, is_limited)
        return settings.build(SamplingConfig)

    def _own_flags(self, kinds: groups.Kinds) -> dict[str, Any]:
        return {name: value for name, value in self._flags.items() if name in merged_options(kinds)}

    def _settings(self, kinds: groups.Kinds) -> Settings:
        return Settings(kinds, self._own_flags(kinds))


def _task_of(source: ModelSource) -> str | None:
    """Work out the task from what the model reads, from what its file states, or else from its head."""
    model = source.described
    for part in model.embedding:
        if part in _BY_INPUT:
            return _BY_INPUT[part]
    if problem := _PROBLEMS.get(source.about.get("problem_type", "")):
        return problem
    if source.about.get("task") == "classifier" and model.labels_num == 1:  # Such as a cross-encoder.
        return "regression"
    if stated := source.about.get("task"):
        return stated
    if "clr" in model.target:
        return "zero_shot"
    return "classifier" if "output_layer_2.weight" in source.tensors else None


def _warn_of_cuts(tally: Tally) -> None:
    if tally.truncated:
        logger.warning("%d inputs were cut at seq_length", tally.truncated)
