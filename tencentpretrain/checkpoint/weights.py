"""Read and write checkpoint files, whole or in shards."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.checksums import ZIP_MAGIC
from tencentpretrain.checkpoint.huggingface.reading import read_model
from tencentpretrain.checkpoint.keys import HEAD_PREFIXES, modern_name, stored_tensors
from tencentpretrain.checkpoint.torch_file import check_version, read_tensors, shard_paths, write_torch_file
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.files.json_text import read_object
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.model import Model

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


def save_checkpoint(
    path: str | Path, model: Model, about: CheckpointAbout, values: Mapping[Tensor, Tensor] | None = None
) -> None:
    """Save the model with its config. Of a LoRA model, only what it trains is saved."""
    own, is_whole = stored_tensors(model), not model.config.use_lora
    kept = {name: tensor for name, tensor in host_tensors(model, values).items() if is_whole or own[name].requires_grad}
    write_checkpoint(path, kept, {**about, "config": model.config.to_dict()})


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


def host_values(model: Model) -> dict[Tensor, Tensor]:
    """Map each of the model's tensors to its value on the host."""
    return {tensor: tensor.detach().cpu() for tensor in set(model.state_dict(keep_vars=True).values())}


def host_tensors(model: Model, values: Mapping[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
    """Return the weights ready to be saved: on the host, still shared where they were, and finite.

    `values` stand in for the model's own, which an engine may have sharded or narrowed.
    """
    tensors = stored_tensors(model)
    copies = values or host_values(model)
    for name, tensor in tensors.items():
        if not copies[tensor].isfinite().all():
            raise Diverged(f"{name} is no longer finite")
    return {name: copies[tensor] for name, tensor in tensors.items()}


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
