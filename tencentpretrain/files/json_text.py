"""JSON objects, whole files or single lines, with errors that say where."""

import json
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile

MAX_DEPTH = 100  # Copying, comparing and saving a value all recurse, and take several frames for each level.

_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class SpelledNumber(str):
    """A number as JSON spells it, since the code 3.10 is not 3.1."""


def parse_object(text: str, path: str | Path, line: int = 1, parse_float: type = float) -> dict[str, Any]:
    """Parse `text`, which starts at `line` of `path`, and refuse anything but a JSON object."""
    value = parse_json(text, path, line, parse_float)
    if not isinstance(value, dict):
        raise InputError(f"{path}:{line}: expected a JSON object, found {text.strip()[:20]!r}")
    return value


def parse_json(text: str, path: str | Path, line: int = 1, parse_float: type = float) -> Any:
    """Parse `text`, which starts at `line` of `path`."""
    try:
        value = json.loads(text, object_pairs_hook=_without_conflicts, parse_float=parse_float, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{line + error.lineno - 1}: not valid JSON: {error.msg}") from error
    except RecursionError:
        raise _too_deep(path, line) from None
    except ValueError as error:
        raise InputError(f"{path}:{line}: {error}") from error
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        raise _too_deep(path, line)
    return _with_whole_characters(value) if _SURROGATE_ESCAPE.search(text) else value


def is_too_deep(value: Any) -> bool:
    """Say whether lists and objects nest more than MAX_DEPTH levels deep, as they do if one holds itself."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(one): one for one in level if isinstance(one, (dict, list, tuple))}
        if not containers:
            return False
        level = [part for one in containers.values() for part in (one.values() if isinstance(one, dict) else one)]
    return True


def is_unicode(text: str) -> bool:
    """Say whether the text is free of lone surrogates, which no encoding can write and no tokenizer accepts."""
    return not _SURROGATE.search(text)


def as_unicode(text: str) -> str:
    """Return the text with U+FFFD for each lone surrogate."""
    return _SURROGATE.sub("\ufffd", text)


def read_object(path: str | Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    return parse_object(TextFile(path).text(), path)


def read_optional_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, or return an empty one if there is no such file."""
    return read_object(path) if path.is_file() else {}


def is_null(value: Any) -> bool:
    """Tell whether a value stands for none. pandas has NaN for that."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_cell(value: Any) -> str | None:
    """Return a scalar as the text that a table would hold, or None for null, lists and objects."""
    if isinstance(value, str):
        return str(value) if value.isascii() else as_unicode(value)
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value) if isinstance(value, int | float) and not is_null(value) else None


def _too_deep(path: str | Path, line: int) -> InputError:
    return InputError(f"{path}:{line}: JSON is nested too deeply; the limit is {MAX_DEPTH} levels")


def _with_whole_characters(value: Any) -> Any:
    """An escape can spell half of a surrogate pair."""
    if isinstance(value, dict):
        return {as_unicode(key): _with_whole_characters(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_whole_characters(part) for part in value]
    return as_unicode(value) if isinstance(value, str) else value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if merged.setdefault(key, value) != value and value == value:  # NaN differs from itself.
            raise ValueError(f"the key {key!r} appears twice with different values")
    return merged
