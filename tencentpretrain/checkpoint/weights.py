"""Read and write checkpoint files, whole or in shards."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tencentpretrain.checkpoint.huggingface.reading import read_model
from tencentpretrain.checkpoint.keys import HEAD_PREFIXES, modern_name, stored_tensors
from tencentpretrain.checkpoint.torch_file import check_version, read_tensors, shard_paths, write_torch_file
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.model import Model

VERSION = 1
_SAMPLED_VALUES = 1024
_SHARD_INDEX = "tencentpretrain_model.bin.index.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, Tensor]
    about: Mapping[str, Any]
    """The config, tokenizer, task and labels; empty in the original's files."""

    @property
    def is_adapter(self) -> bool:
        return all(is_adapter_key(name) or name.startswith(HEAD_PREFIXES) for name in self.tensors) and any(
            map(is_adapter_key, self.tensors)
        )


def save_checkpoint(
    path: str | Path, model: Model, about: Mapping[str, Any], values: Mapping[Tensor, Tensor] | None = None
) -> None:
    """A LoRA model is saved as what it trains."""
    own, is_whole = stored_tensors(model), not model.config.use_lora
    kept = {name: tensor for name, tensor in host_tensors(model, values).items() if is_whole or own[name].requires_grad}
    write_checkpoint(path, kept, {**about, "config": model.config.to_dict()})


def write_checkpoint(path: str | Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> None:
    content = OrderedDict(tensors)
    if about:
        # torch keeps this attribute with the dict and looks up only module names in it, so the original loads the file.
        content._metadata = {"tencentpretrain": {**about, "version": VERSION}}  # type: ignore[attr-defined]
    write_torch_file(path, content)


def write_shards(folder: Path, checkpoint: Checkpoint, limit: int) -> int:
    """The original's sharded form. A shard is closed once it has more than `limit` weights; returns their number."""
    shards: list[dict[str, Tensor]] = []
    for name, tensor in checkpoint.tensors.items():
        if not shards or sum(one.numel() for one in shards[-1].values()) > limit:
            shards.append({})
        shards[-1][name] = tensor
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards):
        file = f"tencentpretrain_model-{number}.bin"
        write_checkpoint(
            folder / file, {name: tensor.clone() for name, tensor in shard.items()}, {} if number else checkpoint.about
        )
        weight_map |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    with write_atomically(folder / _SHARD_INDEX) as index:
        index.write(json.dumps({"weight_map": weight_map, "metadata": {"total_size": size}}, indent=2).encode())
    return len(shards)


def host_values(model: Model) -> dict[Tensor, Tensor]:
    return {tensor: tensor.detach().cpu() for tensor in set(model.state_dict(keep_vars=True).values())}


def host_tensors(model: Model, values: Mapping[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
    """The weights, ready to be saved: on the host, still shared where they were, and finite.

    `values` stand in for the model's own, which an engine may have sharded or narrowed.
    """
    tensors = stored_tensors(model)
    copies = values or host_values(model)
    for name, tensor in tensors.items():
        if not copies[tensor].isfinite().all():
            raise Diverged(f"{name} is no longer finite")
    return {name: copies[tensor] for name, tensor in tensors.items()}


def fingerprint_of(tensors: Mapping[str, Tensor]) -> str:
    """Tells sets of weights apart by a sample of each tensor, so that a large model takes no longer."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach().flatten()
        digest.update(name.encode() + values[:: 1 + len(values) // _SAMPLED_VALUES].float().numpy().tobytes())
    return digest.hexdigest()


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Ours, the original's, a sharded folder, a Hugging Face folder or hf:NAME."""
    if is_huggingface(path) and not Path(path, _SHARD_INDEX).is_file():
        return Checkpoint(Path(path), *read_model(path))
    path, about = Path(path), {}
    tensors: dict[str, Tensor] = {}
    for file in _shards(path) if path.is_dir() else [path]:
        content = read_tensors(file)
        metadata = getattr(content, "_metadata", None)
        if isinstance(metadata, Mapping) and "tencentpretrain" in metadata:
            about = metadata["tencentpretrain"]
            check_version(file, "checkpoint", about.get("version") if isinstance(about, Mapping) else None, VERSION)
        tensors |= {modern_name(name): tensor for name, tensor in content.items()}
    return Checkpoint(path, tensors, about)


def _shards(folder: Path) -> list[Path]:
    index = folder / _SHARD_INDEX
    if not index.is_file():
        raise InputError(f"{folder}: is a folder without {_SHARD_INDEX} or a config.json, so it holds no model")
    return shard_paths(index)
