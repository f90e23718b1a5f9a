"""Merge settings from their sources, and remember which source gave each.

From weakest to strongest: default < checkpoint, dataset or resumed run < JSON config < typed flag.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tencentpretrain.config import data, inactive, parallel, retrieval, run, tasks, tools
from tencentpretrain.config.bundled import find_config
from tencentpretrain.config.model import ModelConfig
from tencentpretrain.config.options import REQUIRED, Config, Option, as_tuple, merged_options, options_of
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.json_text import parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Config)

MODEL = (ModelConfig, inactive.InactiveModelConfig)
TOKENIZER = (data.TokenizerConfig, data.ImageTokenizerConfig)
CORPUS = (data.CorpusConfig, data.ReadingConfig)
EXAMPLES = (data.DataConfig, *TOKENIZER, data.TargetTokenizerConfig)

# The settings of each command.
BUILD_VOCAB = (data.VocabularyConfig, *CORPUS)
PREPROCESS = (data.PreprocessConfig, *CORPUS, data.FolderConfig, *EXAMPLES)
PRETRAIN = (run.PretrainConfig, run.OptimConfig, parallel.ParallelConfig, data.FolderConfig, *EXAMPLES, *MODEL)
TUNING = (run.OptimConfig, tasks.AdversaryConfig, parallel.ParallelConfig, data.ReadingConfig, *TOKENIZER, *MODEL)
FINETUNE = (run.FinetuneConfig, *TUNING)
PREDICT = (run.PredictConfig, data.ReadingConfig, *TOKENIZER, *MODEL)
RUN_MODEL = (tools.LoadConfig, data.EncodingConfig, *TOKENIZER, *MODEL)
GENERATE_LM = (tools.LinesConfig, tools.SamplingConfig, *RUN_MODEL)
GENERATE_SEQ2SEQ = (*GENERATE_LM, tools.TargetSideConfig)
EVALUATE = (tools.EvaluateConfig, tools.LoadConfig, data.ReadingConfig, *EXAMPLES, *MODEL)
EXPORT = (tools.ConvertConfig, run.ModelRunConfig, *TOKENIZER, *MODEL)

_RETRIEVER = (retrieval.TowerConfig, data.ReadingConfig, *TOKENIZER, *MODEL)
BUILD_INDEX = (retrieval.IndexConfig, *_RETRIEVER)
SEARCH = (retrieval.QueryConfig, retrieval.LookupConfig, *_RETRIEVER)
EVALUATE_RETRIEVER = (retrieval.QuestionsConfig, *_RETRIEVER)

_EVERY_KIND = (
    *BUILD_INDEX,
    *(kind for kind in vars(tasks).values() if isinstance(kind, type) and issubclass(kind, Config)),
    *EVALUATE_RETRIEVER,
    *GENERATE_LM,
    *PREPROCESS,
    *PRETRAIN,
    *FINETUNE,
    *PREDICT,
    run.ProcessConfig,
)
_EVERY_KEY = frozenset(name for kind in _EVERY_KIND for name in options_of(kind))
# These decide which config file is read, or act before it is.
_FLAG_ONLY = frozenset({"config_path", *options_of(run.ProcessConfig)})


class Settings:
    def __init__(self, kinds: Iterable[type[Config]], typed: Mapping[str, Any]) -> None:
        self._kinds = (*kinds, run.ProcessConfig)
        self._options: dict[str, Option] = merged_options(self._kinds)
        self._typed = self._checked(typed)
        self._filed: dict[str, Any] = {}
        self._inherited: dict[str, Any] = {}
        self._config_name: str | None = None
        self._needless: dict[str, str] = {}
        self._decided: dict[str, Any] = {}
        if "config_path" in self._typed:
            self.read_config_file()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_options"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Settings.__init__(self, state["_kinds"], {})  # A pickled option would no longer know that it is REQUIRED.
        vars(self).update(state)

    def __contains__(self, name: str) -> bool:
        return name in self._options

    def __getitem__(self, name: str) -> Any:
        for source in (self._typed, self._filed, self._inherited):
            if name in source:
                return source[name]
        if self._options[name].default is REQUIRED:
            raise InputError(f"--{name} is required")
        return self._options[name].default

    def get(self, name: str) -> Any:
        """None if this command has no such setting."""
        return self[name] if name in self._options else None

    def build(self, kind: type[Kind], **decided: Any) -> Kind:
        """`decided` holds what the command itself has worked out, which beats every source."""
        return kind(**{name: decided[name] if name in decided else self[name] for name in options_of(kind)})

    def replace(self, **typed: Any) -> "Settings":
        """Fresh settings of the same command line, with these flags typed last."""
        return Settings(self._kinds[:-1], self._typed | typed)

    def kind_of(self, base: type[Kind]) -> type[Kind]:
        """The command's own variant of a group of settings."""
        return next(kind for kind in self._kinds if issubclass(kind, base))

    def kinds_of_a_run(self) -> list[type[Config]]:
        """The groups that a resumed run takes over. Its model and tokenizer ride apart, and its devices may change."""
        apart = (*MODEL, *TOKENIZER, parallel.ParallelConfig, run.ProcessConfig)
        return [kind for kind in self._kinds if kind not in apart]

    def inputs_besides(self, output: str) -> list[str]:
        """Every path in the settings but that of `output`, which must not overwrite any of them."""
        names = (name for name in self._options if name.endswith(("_path", "_map")) and name != output)
        return [path for name in names if self.is_given(name) for path in as_tuple(self[name]) if path]

    def is_typed(self, name: str) -> bool:
        return name in self._typed

    def is_inherited(self, name: str) -> bool:
        return name in self._inherited

    def is_given(self, name: str) -> bool:
        """Whether the user set it, by a flag or in the config file."""
        return name in self._typed or name in self._filed

    def describe(self, name: str) -> str:
        """The value of a setting with its source, for a message."""
        value = self[name]
        if name in self._typed:
            words = () if value is True else value if isinstance(value, tuple) else (value,)
            return " ".join([f"--{name}", *map(str, words)])
        return f"{name} {json.dumps(value)}" + (f" in {self._config_name}" if name in self._filed else "")

    def inherit(self, values: Mapping[str, Any], source: object, weakest: bool = False) -> None:
        """Take the settings that a stored file carries. A later file beats an earlier one, unless `weakest`."""
        storable = self._options.keys() - options_of(run.ProcessConfig).keys()  # No file may name a plugin.
        try:
            checked = self._checked({key: value for key, value in values.items() if key in storable})
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        self._inherited = checked | self._inherited if weakest else self._inherited | checked

    def read_config_file(self) -> None:
        """Read --config_path, once. Commands call this to fall back on its default."""
        if self._config_name is not None:
            return
        self._config_name = self["config_path"]
        text = TextFile(find_config(self["config_path"])).text()
        values = parse_object(text, self["config_path"])
        if "model_type" in values or "architectures" in values:
            raise InputError(
                f"{self._config_name}: is a Hugging Face config; leave out --config_path, and give its folder or "
                "hf:NAME as the model's path"
            )
        for key, value in values.items():
            try:
                if key in _FLAG_ONLY:
                    raise InputError(f"{key} cannot be set in a config file; pass --{key}")
                if key in self._options or key not in _EVERY_KEY:
                    self._filed |= self._checked({key: value})
                else:
                    self._filed[key] = value
                    self._needless[key] = "this command has no such setting"
            except InputError as error:
                line = text.count("\n", 0, max(0, text.find(json.dumps(key)))) + 1
                raise InputError(f"{self._config_name}:{line}: {error}") from error

    def mark_needless(self, names: Iterable[str], reason: str) -> None:
        """Record that these settings have no effect on this run."""
        self._needless |= dict.fromkeys(names, reason)

    def mark_used(self, names: Iterable[str]) -> None:
        """Record that these settings have an effect, although their usual condition is not met."""
        self._needless |= dict.fromkeys(names, "")

    def note_decided(self, values: Mapping[str, Any]) -> None:
        """Record what the command chose in place of these settings, since others may have an effect through it."""
        self._decided |= values

    def log_needless(self) -> None:
        """Say which of the user's settings have no effect: one line per reason."""
        by_reason = defaultdict(list)
        for name in {**self._filed, **self._typed}:
            if reason := self._needless[name] if name in self._needless else self._why_needless(self._options[name]):
                by_reason[reason].append(f"--{name}" if name in self._typed else f"config key {name}")
        for reason, names in by_reason.items():
            logger.info("%s %s needless: %s", ", ".join(names), "is" if len(names) == 1 else "are", reason)

    def _why_needless(self, option: Option) -> str | None:
        if option.refused:
            return "that is the default"
        if option.applies({name: self._decided.get(name, self[name]) for name in option.when or ()}):
            return option.needless
        conditions = [(name, one) for name, values in (option.when or {}).items() for one in as_tuple(values)]
        wanted = (name if one is True else f"{name} {one}" for name, one in conditions)
        return f"used only with {' or '.join(wanted)}"

    def _checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = {other: name for name, option in self._options.items() for other in option.also}
        values = {names.get(name, name): value for name, value in values.items()}
        for name in values:
            if name not in self._options:
                raise InputError(f"unknown key {name!r}{suggest(name, _EVERY_KEY - {name})}")
        return {name: self._options[name].check(value) for name, value in values.items()}


def read_model_config(path_or_name: str, **overrides: Any) -> ModelConfig:
    """The architecture in a JSON config, given by its path or by a bundled name such as `bert/mini`."""
    return Settings(PRETRAIN, {"config_path": path_or_name, **overrides}).build(ModelConfig)
