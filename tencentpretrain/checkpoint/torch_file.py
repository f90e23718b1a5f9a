"""The one reader and the one writer of torch files."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.text import check_file


def write_torch_file(path: str | Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch hides a failed write behind its failure to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_torch_file(path: str | Path, kind: str) -> Mapping[str, Any]:
    """Tensors and plain data only, so the file can run no code. `kind` is what the file should be."""
    is_archive = zipfile.is_zipfile(check_file(path))
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:  # Damaged files raise almost anything.
        code = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it refers to {code[1]}, and a {kind} may hold no code" if code else "truncated, damaged or foreign"
        raise InputError(f"{path}: cannot be read as a {kind}: {cause}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a {kind}")
    return content


def check_version(path: str | Path, kind: str, found: object, current: int) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path}: is not a {kind} of this project")
    if found > current:
        raise InputError(f"{path}: has {kind} format version {found}, newer than this release's {current}")
