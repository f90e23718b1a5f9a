"""Merge a command's settings from their sources, and remember which source gave each.

The work itself reads frozen dataclasses, which `Settings.build` makes.
"""

import enum
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from tencentpretrain.config.bundled import find_config
from tencentpretrain.config.groups import PRETRAIN
from tencentpretrain.config.model import ModelConfig
from tencentpretrain.config.options import (
    OPTION_NAMES,
    REQUIRED,
    SET,
    Config,
    Option,
    as_tuple,
    merged_options,
    options_of,
)
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.json_text import parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Config)

# These decide which config file is read, or act before it is.
_FLAG_ONLY = frozenset({"config_path", *options_of(ProcessConfig)})


class Source(enum.IntEnum):
    """Where a value comes from, weakest first."""

    DEFAULT = enum.auto()
    DEEPSPEED_FILE = enum.auto()
    DATASET = enum.auto()
    STORED = enum.auto()  # A checkpoint, an adapter or a resumed run.
    DERIVED = enum.auto()  # Worked out from those: rescaled step counts, sentence pooling, a stored CRF.
    CONFIG_FILE = enum.auto()
    FLAG = enum.auto()


class Settings:
    """The values of the groups `kinds`. `typed` holds the flags or keywords that the user gave.

    Rows that the API was given travel beside the values, `in_memory`, under the names that stand for their paths.
    """

    def __init__(
        self, kinds: Iterable[type[Config]], typed: Mapping[str, Any], in_memory: Mapping[str, Any] | None = None
    ) -> None:
        self.kinds, self.in_memory = tuple(kinds), in_memory or {}
        self._values: dict[Source, dict[str, Any]] = {source: {} for source in Source}
        self._values[Source.FLAG] = self._checked(typed)
        self._config_name: str | None = None
        self._needless: dict[str, str] = {}
        self._decided: dict[str, Any] = {}
        if self.is_typed("config_path"):
            self.read_config_file()

    def __contains__(self, name: str) -> bool:
        return name in self.options

    def __getitem__(self, name: str) -> Any:
        if (source := self.source_of(name)) is not Source.DEFAULT:
            return self._values[source][name]
        if self.options[name].default is REQUIRED:
            raise InputError(f"--{name} is required")
        return self.options[name].default

    @property
    def options(self) -> Mapping[str, Option]:
        """The declarations of this command's settings, by name."""
        return merged_options((*self.kinds, ProcessConfig))

    def build(self, kind: type[Kind], **decided: Any) -> Kind:
        """Make the command's own variant of the group `kind`, or its defaults if the command has no such group.

        `decided` holds what the command itself has worked out, which beats every source.
        """
        kind = next((own for own in self.kinds if issubclass(own, kind)), kind)
        values = {name: self[name] for name in options_of(kind) if name in self and name not in decided}
        return kind(**values, **decided)

    def replace(self, **typed: Any) -> "Settings":
        """Make fresh settings of the same command line, with these flags typed last."""
        return Settings(self.kinds, self._values[Source.FLAG] | typed, self.in_memory)

    def named_inputs(self) -> list[str]:
        """List the paths that the user gave to be read."""
        names = (
            name for name, option in self.options.items() if name.endswith(("_path", "_map")) and not option.writes
        )
        return [path for name in names if self.is_given(name) for path in as_tuple(self[name]) if path]

    def named_outputs(self) -> list[tuple[str, str]]:
        """List the paths to be written, each with its Option.writes."""
        known = [name for name, option in self.options.items() if option.default is not REQUIRED or self.is_given(name)]
        return [(self[name], kind) for name in known if (kind := self.options[name].writes) and self[name]]

    def source_of(self, name: str) -> Source:
        """Return the strongest source that has a value for the setting."""
        _check_declared(name)
        return max((source for source, values in self._values.items() if name in values), default=Source.DEFAULT)

    def is_typed(self, name: str) -> bool:
        """Whether a flag or keyword sets it."""
        return self.source_of(name) is Source.FLAG

    def is_given(self, name: str) -> bool:
        """Whether the user set it, by a flag or in the config file."""
        return self.source_of(name) >= Source.CONFIG_FILE

    def describe(self, name: str) -> str:
        """Spell the value of a setting with its source, for a message."""
        value = self[name]
        if self.is_typed(name):
            return f"--{name}" if value is True else " ".join([f"--{name}", *map(str, as_tuple(value))])
        place = f" in {self._config_name}" if self.is_given(name) else ""
        return f"{name} {json.dumps(value)}{place}"

    def add(self, source: Source, values: Mapping[str, Any], path: object) -> None:
        """Take from the file `path` the values that this command has.

        Within a source the last value wins, but among datasets the first stays.
        """
        storable = self.options.keys() - options_of(ProcessConfig).keys()  # No file may name a plugin.
        try:
            checked = self._checked({key: value for key, value in values.items() if key in storable})
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        earlier = self._values[source]
        self._values[source] = checked | earlier if source is Source.DATASET else earlier | checked

    def read_config_file(self) -> None:
        """Read --config_path, once. Commands call this to fall back on its default."""
        if self._config_name is not None:
            return
        self._config_name = self["config_path"]
        text = TextFile(find_config(self["config_path"])).text()
        values, filed = parse_object(text, self["config_path"]), self._values[Source.CONFIG_FILE]
        if "model_type" in values or "architectures" in values:
            raise InputError(
                f"{self._config_name}: is a Hugging Face config; leave out --config_path, and give its folder or "
                "hf:NAME as the model's path"
            )
        for key, value in values.items():
            try:
                if key in _FLAG_ONLY:
                    raise InputError(f"{key} cannot be set in a config file; pass --{key}")
                if key in self or key not in OPTION_NAMES:
                    filed.update(self._checked({key: value}))
                else:
                    filed[key] = value
                    self.mark_needless([key], "this command has no such setting")
            except InputError as error:
                line = text.count("\n", 0, max(0, text.find(json.dumps(key)))) + 1
                raise InputError(f"{self._config_name}:{line}: {error}") from error

    def mark_needless(self, names: Iterable[str], reason: str) -> None:
        """Record that these settings have no effect on this run."""
        for name in names:
            _check_declared(name)
            self._needless[name] = reason

    def mark_used(self, names: Iterable[str]) -> None:
        """Record that these settings have an effect, although their usual condition is not met."""
        self.mark_needless(names, reason="")

    def note_decided(self, values: Mapping[str, Any]) -> None:
        """Record what the command chose in place of these settings, since others may have an effect through it."""
        self._decided.update(values)

    def log_needless(self) -> None:
        """Say which of the user's settings have no effect: one line per reason."""
        by_reason = defaultdict(list)
        for name in self._values[Source.CONFIG_FILE] | self._values[Source.FLAG]:
            if reason := self._why_needless(name):
                by_reason[reason].append(f"--{name}" if self.is_typed(name) else f"config key {name}")
        for reason, names in by_reason.items():
            logger.info("%s %s needless: %s", ", ".join(names), "is" if len(names) == 1 else "are", reason)

    def _why_needless(self, name: str) -> str | None:
        if name in self._needless:
            return self._needless[name]
        option = self.options[name]
        if option.refused:
            return "that is the default"
        if option.applies({other: self._decided.get(other, self[other]) for other in option.when or ()}):
            return option.needless
        conditions = [(other, one) for other, values in (option.when or {}).items() for one in as_tuple(values)]
        wanted = (other if one in (True, SET) else f"{other} {one}" for other, one in conditions)
        return f"used only with {' or '.join(wanted)}"

    def _checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = {other: name for name, option in self.options.items() for other in option.also}
        values = {names.get(name, name): value for name, value in values.items()}
        for name in values:
            if name not in self:
                raise InputError(f"unknown key {name!r}{suggest(name, OPTION_NAMES - {name})}")
        return {name: self.options[name].check(value) for name, value in values.items()}


def read_model_config(path_or_name: str, **overrides: Any) -> ModelConfig:
    """Read the architecture in a JSON config, given by its path or by a bundled name such as `bert/mini`."""
    return Settings(PRETRAIN, {"config_path": path_or_name, **overrides}).build(ModelConfig)


def _check_declared(name: str) -> None:
    """A misspelt name in our own code must not pass for a setting that the user left out."""
    if name not in OPTION_NAMES:
        raise KeyError(f"no command has the setting {name!r}")
