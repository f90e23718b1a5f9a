"""How a setting is declared and checked."""

import dataclasses
import functools
import math
import os
import re
import types
import typing
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast, dataclass_transform

from tencentpretrain.errors import InputError, shown
from tencentpretrain.files.json_text import MAX_DEPTH, is_too_deep

SET = object()
"""In `when`, any value that is not empty or zero."""
REQUIRED: Any = dataclasses.MISSING
OPTION_NAMES: set[str] = set()
"""Of every declared group."""
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false", dict: "an object"}
_LASTING_RULES = (
    "on_resume",
    "counts_steps",
    "free_to_change",
    "fixed_by_dataset",
    "writes",
)  # They survive a redeclaration.

MAX_COUNT = 10**12
"""Of a whole number with no maximum of its own. Sums and small multiples of it still fit 64 bits."""
MAX_NUMBER = 1e30
"""Of any other number. It fits a float32."""
MAX_WIDTH, MAX_LAYERS, MAX_PROCESSES, MAX_SEED = 1_000_000, 4096, 1024, 2**64 - 1

_PATH_NAME = re.compile(r"(.*_)?(paths?|path_list|map|dir|file)|vocab_\d|deepspeed_config|resume_from_checkpoint")
_NEVER_EMPTY = ("pretrained_model_path", "load_model_path")  # An unset shell variable must not mean random weights.
_PATH_BYTES, _NAME_BYTES = 4095, 255


@dataclass(frozen=True)
class Option:
    """One setting: at once a flag, a keyword of the API and a key in a JSON config."""

    name: str
    default: Any
    type: type
    is_list: bool
    is_nullable: bool
    help: str
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    aliases: Mapping[str, str] | None = None
    """Other spellings of a value."""
    also: tuple[str, ...] = ()
    """Megatron's names for the flag."""
    when: Mapping[str, Any] | None = None
    """The option has an effect only if one of these other settings has the value, or one of the values, given."""
    needless: str | None = None
    """Why the option never has an effect."""
    refused: str | None = None
    """Why only the default is accepted."""
    is_positional: bool = False
    has_weights: bool = False
    """Numbers may stand between its strings, and are kept as text."""
    on_resume: Literal["inherit", "forget"] = "inherit"
    """A resumed run forgets the settings that only say what to do now."""
    counts_steps: bool = False
    """The value is a number of batches, so it is rescaled when a run resumes with other accumulation."""
    free_to_change: bool = False
    """Changing it does not make stored weights mean something else."""
    fixed_by_dataset: bool = False
    """It decided how the corpus was cut, so training cannot change it."""
    writes: Literal["file", "result", "folder", "run", "log"] | None = None
    """It names an output: a plain file, a costly result or a folder of them, the stem of a run, or the log."""

    @functools.cached_property
    def is_path(self) -> bool:
        """Whether the value names a file or a folder."""
        return self.type is str and _PATH_NAME.fullmatch(self.name) is not None

    @property
    def limit(self) -> float:
        """The largest number that is accepted. A huge number of steps is a common way to say never."""
        if self.maximum is not None:
            return self.maximum
        return MAX_NUMBER if self.type is float or self.counts_steps or self.needless else MAX_COUNT

    def check(self, value: Any) -> Any:
        """Return `value` in its canonical type, or raise. An optional path that is empty counts as left out."""
        if self.is_path and self.is_nullable and self.name not in _NEVER_EMPTY and isinstance(value, str):
            value = value or None
        is_blank = self.is_list and isinstance(value, str | list) and value in ("", [""])  # As from an unset variable.
        if self.is_nullable and (value is None or is_blank):
            return None
        if self.is_list:
            value = tuple(map(self._check_one, value if isinstance(value, list | tuple) else [value]))
        else:
            value = self._check_one(value)
        if self.refused and value != self.default:
            raise InputError(f"{self.name} is not supported: {self.refused}")
        return value

    def applies(self, values: Any) -> bool:
        """Whether `when` holds, given the other settings by name."""
        for name, wanted in (self.when or {}).items():
            if values[name] if wanted is SET else {*as_tuple(wanted)} & {*as_tuple(values[name])}:
                return True
        return not self.when

    def _check_one(self, value: Any) -> Any:
        value = self._convert(value)
        if type(value) is not self.type or (isinstance(value, float) and not math.isfinite(value)):
            raise InputError(f"{self.name} must be {_TYPE_NAMES[self.type]}, not {shown(value)}")
        if isinstance(value, str):
            value = (self.aliases or {}).get(value, value)
            self._check_text(value)
        elif isinstance(value, dict):
            self._check_object(value)
        elif self.type is not bool:
            self._check_number(cast(float, value))
        return value

    def _check_number(self, value: float) -> None:
        least = -self.limit if self.minimum is None else self.minimum
        if value < least:
            raise InputError(f"{self.name} must be at least {shown(least)}, not {shown(value)}")
        if value > self.limit:
            raise InputError(f"{self.name} must be at most {shown(self.limit)}, not {shown(value)}")

    def _check_text(self, value: str) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name} must be one of {', '.join(self.choices)}, not {shown(value)}")
        if "\0" in value:
            raise InputError(f"{self.name} holds a NUL character: {shown(value)}")
        try:
            # Python spells the bytes of a file's name that are not UTF-8 as surrogates, and only a path may have those.
            encoded = os.fsencode(value) if self.is_path else value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{self.name} is not valid Unicode: {shown(value)}") from None
        if not self.is_path:
            return
        # An empty folder is the working directory, and a path that may go unused is refused only when it is opened.
        if not value and not self.name.endswith("_dir") and not (self.when or self.needless):
            raise InputError(f"{self.name} is empty; it must name a path")
        if len(encoded) > _PATH_BYTES or max(map(len, encoded.split(b"/"))) > _NAME_BYTES:
            limits = f"a name may have {_NAME_BYTES} bytes, and a path {_PATH_BYTES}"
            raise InputError(f"{self.name} is too long ({limits}): {shown(value)}")

    def _check_object(self, value: dict[Any, Any]) -> None:
        if is_too_deep(value):
            raise InputError(f"{self.name} is nested too deeply; the limit is {MAX_DEPTH} levels")
        if not all(isinstance(key, str) for key in value):
            raise InputError(f"{self.name} must have strings as its keys, not {shown(list(value))}")

    def _convert(self, value: Any) -> Any:
        """JSON writers disagree on 1 and 1.0, and on true and "true"."""
        if self.type is float and type(value) is int:
            self._check_number(value)  # Or it might not fit a float.
            return float(value)
        if self.type is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if self.has_weights and type(value) in (int, float) and abs(value) <= MAX_NUMBER:
            return str(value)
        if self.choices == ("true", "false") and isinstance(value, bool):
            return str(value).lower()
        return os.fspath(value) if isinstance(value, os.PathLike) else value


def option(default: Any, help: str = "", **rules: Any) -> Any:
    """Declare a field of a Config; `rules` are the optional fields of Option."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class Config:
    """A group of settings, as a frozen dataclass. The first line of a subclass's docstring heads it in `--help`."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("tencentpretrain.config."):  # Any other subclass brings its own decorator.
            OPTION_NAMES.update(options_of(dataclass(frozen=True, kw_only=True)(cls)))

    def __post_init__(self) -> None:
        for name, declared in options_of(type(self)).items():
            object.__setattr__(self, name, declared.check(getattr(self, name)))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON would hold them."""
        values = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def merged_options(kinds: tuple[type[Config], ...]) -> dict[str, Option]:
    """Return the declarations of several groups. Where two share a name, the earlier one's counts."""
    return _merge(cast(Hashable, kinds))


def options_of(kind: type[Config]) -> dict[str, Option]:
    """Return a group's declarations by name."""
    return merged_options((kind,))


@functools.cache
def _merge(kinds: tuple[type[Config], ...]) -> dict[str, Option]:
    return {name: option for kind in reversed(kinds) for name, option in _read_fields(kind).items()}


def _read_fields(kind: type[Config]) -> dict[str, Option]:
    options, inherited = {}, merged_options(tuple(base for base in kind.__bases__ if issubclass(base, Config)))
    for field in dataclasses.fields(kind):
        annotation: Any = field.type
        is_nullable = isinstance(annotation, types.UnionType)
        if is_nullable:
            annotation = typing.get_args(annotation)[0]
        is_list = typing.get_origin(annotation) is tuple
        value_type = typing.get_args(annotation)[0] if is_list else typing.get_origin(annotation) or annotation
        rules = {rule: getattr(inherited[field.name], rule) for rule in _LASTING_RULES if field.name in inherited}
        rules.update(field.metadata)
        options[field.name] = Option(field.name, field.default, value_type, is_list, is_nullable, **rules)
    return options


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a list-valued setting as it is, and any other as a tuple of one."""
    return value if isinstance(value, tuple) else (value,)
