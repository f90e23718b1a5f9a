"""Read and write checkpoint files, whole or in shards."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tencentpretrain.checkpoint.keys import modern_name, stored_tensors
from tencentpretrain.checkpoint.torch_file import check_version, read_torch_file, write_torch_file
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.files.json_text import read_object
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.model import Model

VERSION = 1
_SHARD_INDEX = "tencentpretrain_model.bin.index.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, Tensor]
    about: Mapping[str, Any]
    """The config, tokenizer, task and labels; empty in the original's files."""

    @property
    def is_adapter(self) -> bool:
        return all(map(is_adapter_key, self.tensors))


def save_checkpoint(
    path: str | Path, model: Model, about: Mapping[str, Any], values: Mapping[Tensor, Tensor] | None = None
) -> None:
    """A LoRA model is saved as its adapters alone."""
    tensors = host_tensors(model, values)
    content = OrderedDict(item for item in tensors.items() if is_adapter_key(item[0]) or not model.config.use_lora)
    # torch keeps this attribute with the dict and looks up only module names in it, so the original can load the file.
    metadata = {"tencentpretrain": {**about, "version": VERSION, "config": model.config.to_dict()}}
    content._metadata = metadata  # type: ignore[attr-defined]
    write_torch_file(path, content)


def host_tensors(model: Model, values: Mapping[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
    """The weights, ready to be saved: on the host, still shared where they were, and finite.

    `values` stand in for the model's own, which an engine may have sharded or narrowed.
    """
    tensors = stored_tensors(model)
    copies = values or {tensor: tensor.detach().cpu() for tensor in set(tensors.values())}
    for name, tensor in tensors.items():
        if not copies[tensor].isfinite().all():
            raise Diverged(f"{name} is no longer finite")
    return {name: copies[tensor] for name, tensor in tensors.items()}


def read_checkpoint(path: str | Path) -> Checkpoint:
    if str(path).startswith("hf:") or (Path(path) / "config.json").is_file():
        raise InputError(f"{path}: this release cannot import Hugging Face models")
    path, about = Path(path), {}
    tensors: dict[str, Tensor] = {}
    for file in _shards(path) if path.is_dir() else [path]:
        content = read_torch_file(file, "checkpoint")
        if not content or not all(isinstance(key, str) and isinstance(one, Tensor) for key, one in content.items()):
            raise InputError(f"{file}: is not a checkpoint, which maps names to tensors and holds nothing else")
        metadata = getattr(content, "_metadata", None)
        if isinstance(metadata, Mapping) and "tencentpretrain" in metadata:
            about = metadata["tencentpretrain"]
            check_version(file, "checkpoint", about.get("version") if isinstance(about, Mapping) else None, VERSION)
        tensors |= {modern_name(name): tensor for name, tensor in content.items()}
    return Checkpoint(path, tensors, about)


def _shards(folder: Path) -> list[Path]:
    index = folder / _SHARD_INDEX
    if not index.is_file():
        raise InputError(f"{folder}: is a folder without {_SHARD_INDEX}, so it is not a sharded checkpoint")
    weight_map = read_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError(f"{index}: weight_map must map each weight to a file in the same folder")
    return [folder / name for name in dict.fromkeys(names)]
