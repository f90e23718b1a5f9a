"""What `tencentpretrain.load` returns. Each ability builds its model when it is first used, as its command would."""

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.cli.commands import COMMANDS, Kinds
from tencentpretrain.config import groups
from tencentpretrain.config.options import merged_options
from tencentpretrain.config.retrieval import TowerConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import FeaturesConfig, SamplingConfig, TargetSideConfig
from tencentpretrain.data.table import ListCell, TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.inference import encoding
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.inference.text_generator import TextGenerator
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.retrieval.towers import PASSAGE, QUERY, Towers
from tencentpretrain.runtime.plugins import import_plugins
from tencentpretrain.tasks import str2task

logger = logging.getLogger(__name__)

_GENERATING: Kinds = (SamplingConfig, TargetSideConfig, *groups.RUN_MODEL)
_EMBEDDING: Kinds = (FeaturesConfig, *groups.RUN_MODEL)
_PREDICTING = {name.split()[1]: command.kinds for name, command in COMMANDS.items() if name.startswith("infer ")}
_PREDICTING |= {"simcse": groups.PREDICT, "dbqa": _PREDICTING["classifier"]}
_PROBLEMS = {"regression": "regression", "multi_label_classification": "classifier_multi_label"}
_LISTS, _TEXTS_OR_LISTS = ("choice", "candidates"), ("content",)
_BY_INPUT = {"patch": "image_classifier", "masked_patch": "image_classifier", "speech": "speech2text"}


class LoadedModel:
    def __init__(self, path: str, task: str | None, flags: Mapping[str, Any]) -> None:
        self.path, self._flags = path, {**flags, "load_model_path": path}
        known = merged_options(sum(_PREDICTING.values(), start=_GENERATING + _EMBEDDING))
        for name in flags.keys() - known.keys() - {"plugins"}:
            raise InputError(f"unknown keyword {name!r}{suggest(name, known)}")
        import_plugins(flags.get("plugins", ()))
        source = ModelSource.trained(self._settings(groups.RUN_MODEL), "load_model_path")
        self._is_dual = source.settings["encoder"] == "dual"
        self.task: str | None = task or _task_of(source)
        """What `predict` does, if anything."""

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        """Each input is a text or a path, a tuple of the task's columns, or a dict of them by name."""
        task, tally = self._predictor.task, Tally()
        columns = (*task.inputs, *task.optional_inputs)
        needed = [name for name, always in (task.columns or dict.fromkeys(task.inputs, True)).items() if always]
        rows = []
        for number, given in enumerate(_several(inputs)):
            values = given if isinstance(given, tuple) else (given,)
            cells = dict(given if isinstance(given, Mapping) else zip(columns, values, strict=False))
            if len(values) > len(columns) or not {*needed} <= cells.keys() <= {*columns}:
                raise InputError(
                    f"input {number}: {task.name} takes {', '.join(columns)}, and needs {', '.join(needed)}"
                )
            if unseen := cells.keys() - {*(task.columns or columns)}:
                raise InputError(f"input {number}: this model was trained without {', '.join(unseen)}")
            for name, cell in cells.items():
                if isinstance(cell, list) and name in task.list_columns:
                    cells[name] = ListCell.of([_text(item, number) for item in cell])
                elif name in _LISTS:
                    if not isinstance(cell, list | tuple):
                        raise InputError(f"input {number}: {name} must be a list of texts")
                    cells[name] = [_text(item, number) for item in cell]
                elif not isinstance(cell, list) or name not in _TEXTS_OR_LISTS:
                    cells[name] = _text(cell, number)
            rows.append(TableRow(f"input {number}", cells))
        predictions = list(map(task.decode, self._predictor.results(task.items(rows, tally))))
        _warn_of_cuts(tally)
        return predictions

    def embed(self, texts: Iterable[str | tuple[str, str]], passages: bool = False) -> Tensor:
        """[texts, width]. A retriever embeds queries, or `passages`, each of which may be a (title, text) pair."""
        texts, tally = _several(texts), Tally()
        if not texts:
            raise InputError("there is no text to embed")
        both = [text if isinstance(text, tuple | list) and len(text) == 2 else ("", text) for text in texts]
        pairs = [(_text(title, at), _text(text, at)) for at, (title, text) in enumerate(both)]
        if self._is_dual or passages:
            vectors = torch.cat(list(self._towers.encode(pairs, PASSAGE if passages else QUERY, tally)))
        else:
            vectors = encoding.embed(self._embedder, (" ".join(filter(None, pair)) for pair in pairs), tally)
            vectors = F.normalize(vectors) if self._embedder.settings["normalize"] else vectors
        _warn_of_cuts(tally)
        return vectors

    def generate(self, prompts: Iterable[str], **sampling: Any) -> list[str]:
        """A language model's text begins with its prompt. The keywords are generate_lm.py's flags for sampling."""
        config = Settings((SamplingConfig,), self._own_flags((SamplingConfig,)) | sampling).build(SamplingConfig)
        requests = [
            self._writer.request(_text(text, at), f"prompt {at}", at, config)
            for at, text in enumerate(_several(prompts))
        ]
        return list(self._writer.write(requests, config))

    def fill_mask(self, text: str, topn: int = 5) -> list[tuple[str, float]]:
        """The likeliest tokens for the mask token that `text` spells, with their probabilities."""
        return encoding.fill_mask(self._masked_model, _text(text, 0), topn)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        if self.task not in _PREDICTING.keys() & str2task.keys():
            raise InputError(
                f"{self.path}: is no model of a task that predicts; fine-tune it, or name its task= in load"
            )
        return Predictor(
            str2task[self.task], ModelSource.trained(self._settings(_PREDICTING[self.task]), "load_model_path")
        )

    @functools.cached_property
    def _embedder(self) -> StoredModel:
        encoding.load_embedder(runner := StoredModel(self._settings(_EMBEDDING)))
        return runner

    @functools.cached_property
    def _towers(self) -> Towers:
        return Towers(self._settings((TowerConfig, *groups.RUN_MODEL)))

    @functools.cached_property
    def _writer(self) -> TextGenerator:
        return TextGenerator(StoredModel(self._settings(_GENERATING)))

    @functools.cached_property
    def _masked_model(self) -> StoredModel:
        (runner := StoredModel(self._settings(groups.RUN_MODEL))).load(["mlm"])
        return runner

    def _own_flags(self, kinds: Kinds) -> dict[str, Any]:
        return {name: value for name, value in self._flags.items() if name in merged_options(kinds)}

    def _settings(self, kinds: Kinds) -> Settings:
        return Settings(kinds, self._own_flags(kinds))


def _task_of(source: ModelSource) -> str | None:
    about, given = source.about, source.settings
    by_input = next((_BY_INPUT[part] for part in given["embedding"] if part in _BY_INPUT), None)
    stated = by_input or _PROBLEMS.get(about.get("problem_type", "")) or about.get("task")
    return stated or (
        "zero_shot" if "clr" in given["target"] else "classifier" if "output_layer_2.weight" in source.tensors else None
    )


def _several(inputs: Iterable[Any]) -> list[Any]:
    if isinstance(inputs, str | Mapping):
        raise InputError("expected a list of inputs; put a single one in a list")
    return list(inputs)


def _text(value: Any, number: int) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"input {number}: expected a text, not {type(value).__name__}")
    return os.fspath(value)


def _warn_of_cuts(tally: Tally) -> None:
    if tally.truncated:
        logger.warning("%d inputs were cut at seq_length", tally.truncated)
