"""The one reader and the one writer of tensor files: torch's, and safetensors."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tencentpretrain.checkpoint.checksums import ZIP_MAGIC, check_archive, checksum_of_tensors
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.json_text import is_unicode, read_object
from tencentpretrain.files.text import check_file

_CHECKSUM_KEY = "tencentpretrain_crc32"  # In the metadata of the safetensors that we write.


def write_torch_file(path: str | Path, content: Mapping[str, Any] | Tensor) -> None:
    """Save `content` in torch's format, atomically."""
    with write_atomically(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch hides a failed write behind its failure to close the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_torch_file(path: str | Path, kind: str) -> Mapping[str, Any]:
    """Read tensors and plain data only, so that the file can run no code. `kind` is what the file should be."""
    with check_file(path).open("rb") as file:
        is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    try:
        can_map = is_archive and check_archive(Path(path)) and is_unicode(str(path))  # Its old format has no checksums.
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # Damaged files raise almost anything.
        cause = "truncated, damaged or foreign"
        if isinstance(error, zipfile.BadZipFile):
            cause += f" ({error})"
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            cause = f"it refers to {code[1]}, and a {kind} may hold no code"
        raise InputError(f"{path}: cannot be read as a {kind}: {cause}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a {kind}")
    return content


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Save the tensors as safetensors, atomically, with a copy of each that shares memory with another."""
    seen: set[int] = set()
    own = {}
    for name, tensor in tensors.items():  # The format refuses tensors that share memory.
        memory = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone(memory_format=torch.contiguous_format) if memory in seen else tensor.contiguous()
        seen.add(memory)
    content = safetensors.torch.save(own, {"format": "pt", _CHECKSUM_KEY: checksum_of_tensors(own)})
    # The library orders the metadata at random, but the same model should give the same bytes.
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    with write_atomically(path) as file:
        file.write(content[:8] + json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(length))
        file.write(memoryview(content)[8 + length :])


def read_tensors(path: Path) -> Mapping[str, Tensor]:
    """Read a file of either format that maps names to tensors, and refuse any other."""
    if path.suffix == ".safetensors":
        return _read_safetensors(check_file(path))
    content = read_torch_file(path, "checkpoint")
    if not content or not all(isinstance(key, str) and isinstance(one, Tensor) for key, one in content.items()):
        raise InputError(f"{path}: is not a checkpoint, which maps names to tensors and holds nothing else")
    return content


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: cannot be read as a checkpoint: truncated, damaged or foreign") from error
    if checksum is not None and checksum != checksum_of_tensors(tensors):
        raise InputError(
            f"{path}: is damaged (a checksum fails); if you edited it, drop {_CHECKSUM_KEY} from its metadata"
        )
    return tensors


def shard_paths(index: Path) -> list[Path]:
    """Return the files that the index of a sharded model names, each once."""
    weight_map = read_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index}: weight_map must map each weight to a file in the same folder")
    return [index.parent / name for name in dict.fromkeys(names)]


def check_version(path: str | Path, kind: str, found: object, current: int) -> None:
    """Refuse a file that has no format version, or a newer one than this release reads."""
    if not isinstance(found, int):
        raise InputError(f"{path}: is not a {kind} of this project")
    if found > current:
        raise InputError(f"{path}: has {kind} format version {found}, newer than this release's {current}")
