"""JSON objects, whole files or single lines, with errors that say where."""

import json
import re
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_object(text: str, path: str | Path, line: int = 1) -> dict[str, Any]:
    """Parse `text`, which starts at `line` of `path`, and refuse anything but a JSON object."""
    value = parse_json(text, path, line)
    if not isinstance(value, dict):
        raise InputError(f"{path}:{line}: expected a JSON object, found {text.strip()[:20]!r}")
    return value


def parse_json(text: str, path: str | Path, line: int = 1) -> Any:
    """Parse `text`, which starts at `line` of `path`."""
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{line + error.lineno - 1}: not valid JSON: {error.msg}") from error
    except RecursionError:
        raise InputError(f"{path}:{line}: JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}:{line}: {error}") from error


def read_object(path: str | Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    return parse_object(TextFile(path).text(), path)


def read_optional_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, or return an empty one if there is no such file."""
    return read_object(path) if path.is_file() else {}


def as_cell(value: Any) -> str | None:
    """Return a JSON scalar as the text that a table would hold, or None for null, lists and objects."""
    if isinstance(value, str):
        # An escape can spell half of a surrogate pair, which no tokenizer accepts.
        return _SURROGATE.sub("\ufffd", value)
    return json.dumps(value) if isinstance(value, int | float) else None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if merged.setdefault(key, value) != value and value == value:  # NaN differs from itself.
            raise ValueError(f"the key {key!r} appears twice with different values")
    return merged
