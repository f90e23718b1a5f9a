"""Read and write checkpoint files, whole or in shards."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.checksums import ZIP_MAGIC
from tencentpretrain.checkpoint.huggingface.reading import read_model
from tencentpretrain.checkpoint.keys import HEAD_PREFIXES, distinct_tensors, modern_name, stored_tensors
from tencentpretrain.checkpoint.torch_file import check_version, read_tensors, shard_paths, write_torch_file
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.files.json_text import read_object
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.model import Model
from tencentpretrain.runtime.shards import local

VERSION = 1
_SAMPLED_VALUES = 1024
_SHARD_INDEX = "tencentpretrain_model.bin.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a stored model's tensors by name, and what its file says about it."""

    path: Path
    tensors: Mapping[str, Tensor]
    about: CheckpointAbout

    @property
    def is_adapter(self) -> bool:
        """Say whether the file holds LoRA weights, and besides them at most heads."""
        has_body = any(not is_adapter_key(name) and not name.startswith(HEAD_PREFIXES) for name in self.tensors)
        return not has_body and any(map(is_adapter_key, self.tensors))


class Outline(NamedTuple):
    """All that a model's checkpoint holds but the values, which may be written while the model is in use."""

    names: dict[str, str]
    """For each stored name, the first name of the same tensor."""
    saved: list[str]
    """Of a LoRA model, only what it trains is saved."""
    about: CheckpointAbout

    @classmethod
    def of(cls, model: Model, about: CheckpointAbout) -> "Outline":
        """Describe the model's checkpoint, with its config."""
        own, first_names = stored_tensors(model), {tensor: name for name, tensor in distinct_tensors(model).items()}
        saved = [name for name, tensor in own.items() if tensor.requires_grad or not model.config.use_lora]
        names = {name: first_names[tensor] for name, tensor in own.items()}
        return cls(names, saved, {**about, "config": model.config.to_dict()})

    @property
    def saved_weights(self) -> list[str]:
        """The first name of each tensor that is saved."""
        return [name for name in self.saved if self.names[name] == name]

    def write(self, path: str | Path, weights: Mapping[str, Tensor]) -> None:
        """Write the checkpoint, given each tensor on the host under its first name."""
        write_checkpoint(path, {name: weights[self.names[name]] for name in self.saved}, self.about)


def save_checkpoint(path: str | Path, model: Model, about: CheckpointAbout) -> None:
    """Save the model with its config, unless a weight is not finite."""
    weights = {name: tensor.detach().cpu() for name, tensor in distinct_tensors(model).items()}
    if spoilt := first_not_finite(weights):
        raise Diverged(f"{spoilt} is no longer finite")
    Outline.of(model, about).write(path, weights)


def write_checkpoint(path: str | Path, tensors: Mapping[str, Tensor], about: CheckpointAbout) -> None:
    """Write the tensors as a flat state dict that carries `about` as its metadata."""
    content = OrderedDict(tensors)
    if about:
        # torch keeps this attribute with the dict and looks up only module names in it, so the original loads the file.
        content._metadata = {"tencentpretrain": {**about, "version": VERSION}}  # type: ignore[attr-defined]
    write_torch_file(path, content)


def write_shards(folder: Path, checkpoint: Checkpoint, limit: int) -> int:
    """Write the original's sharded form and return the number of shards. Each closes past `limit` weights."""
    shards: list[dict[str, Tensor]] = []
    for name, tensor in checkpoint.tensors.items():
        if not shards or sum(one.numel() for one in shards[-1].values()) > limit:
            shards.append({})
        shards[-1][name] = tensor
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards):
        file = f"tencentpretrain_model-{number}.bin"
        about = checkpoint.about if number == 0 else {}
        write_checkpoint(folder / file, {name: tensor.clone() for name, tensor in shard.items()}, about)
        weight_map |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    with write_atomically(folder / _SHARD_INDEX) as index:
        index.write(json.dumps({"weight_map": weight_map, "metadata": {"total_size": size}}, indent=2).encode())
    return len(shards)


@torch.no_grad()
def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Name the first tensor of which this rank holds a NaN or an infinity. Either shows in the extremes."""
    for name, tensor in tensors.items():
        if local(tensor).numel() and not torch.stack(local(tensor).aminmax()).isfinite().all():
            return name
    return None


def fingerprint_of(tensors: Mapping[str, Tensor]) -> str:
    """Hash a sample of each tensor, which tells sets of weights apart and takes no longer for a large model."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach().flatten()
        digest.update(name.encode() + values[:: 1 + len(values) // _SAMPLED_VALUES].float().numpy().tobytes())
    return digest.hexdigest()


def is_checkpoint(path: str | Path) -> bool:
    """Tell a file or a sharded folder in torch's format from anything else, without reading it."""
    if Path(path, _SHARD_INDEX).is_file():
        return not is_huggingface(path)
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        head = file.read(512)
    return head.startswith(ZIP_MAGIC) and b"/data.pkl" in head


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a file of ours or of the original, a sharded folder, a Hugging Face folder or hf:NAME."""
    index = Path(path, _SHARD_INDEX)
    if is_huggingface(path) and not index.is_file():
        return Checkpoint(Path(path), *read_model(path))
    path, about = Path(path), CheckpointAbout()
    if path.is_dir() and not index.is_file():
        raise InputError(f"{path}: is a folder without {_SHARD_INDEX} or a config.json, so it holds no model")
    tensors: dict[str, Tensor] = {}
    for file in shard_paths(index) if path.is_dir() else [path]:
        content = read_tensors(file)
        metadata = getattr(content, "_metadata", None)
        if isinstance(metadata, Mapping) and "tencentpretrain" in metadata:
            about = metadata["tencentpretrain"]
            check_version(file, "checkpoint", about.get("version") if isinstance(about, Mapping) else None, VERSION)
        tensors |= {modern_name(name): tensor for name, tensor in content.items()}
    listed = read_object(index)["weight_map"] if path.is_dir() else ()
    if missing := [name for name in listed if modern_name(name) not in tensors]:
        raise InputError(f"{index}: lists {missing[0]!r}, which none of its shards holds")
    return Checkpoint(path, tensors, about)
