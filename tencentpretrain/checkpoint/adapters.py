"""A LoRA adapter and the model that it adapts."""

from pathlib import Path

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.keys import HEAD_PREFIXES, as_two_towers
from tencentpretrain.checkpoint.weights import Checkpoint, fingerprint_of, read_checkpoint
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import absolute_name
from tencentpretrain.layers.lora import is_adapter_key

_ADVICE = "name the base here, and this file as --lora_pretrained_model_path"


def describe_base(base: Checkpoint) -> dict[str, str]:
    """Return what an adapter records of its base model: where it is, and a fingerprint of its body."""
    body = {name: tensor for name, tensor in base.tensors.items() if not name.startswith(HEAD_PREFIXES)}
    return {"path": absolute_name(base.path), "fingerprint": fingerprint_of(body)}


def read_with_adapter(path: str, adapter_path: str | None, finds_base: bool) -> tuple[Checkpoint, Checkpoint | None]:
    """Read a model and its adapter, if it has one. With `finds_base`, `path` may be an adapter that knows its base."""
    base = read_checkpoint(path)
    adapter = read_checkpoint(adapter_path) if adapter_path else None
    if base.is_adapter:
        recorded = base.about.get("base", {}).get("path")
        if not (finds_base and recorded) or adapter:
            raise InputError(f"{path}: is a LoRA adapter without its base model; {_ADVICE}")
        base, adapter = read_checkpoint(_find_base(path, recorded)), base
    if adapter is None:
        return base, None
    if not adapter.is_adapter:
        raise InputError(f"{adapter.path}: is not a LoRA adapter")
    known = adapter.about.get("base")
    if known and known["fingerprint"] != describe_base(base)["fingerprint"]:
        origin = known["path"]
        raise InputError(f"{adapter.path}: adapts other weights than those of {base.path}; it was trained on {origin}")
    return base, adapter


def _find_base(path: str, recorded: str) -> str:
    beside = Path(path).with_name(Path(recorded).name)  # The two may have moved together.
    for candidate in (Path(recorded), beside):
        if candidate.exists():
            return str(candidate)
    if not recorded.startswith("hf:"):
        raise InputError(f"{path}: is a LoRA adapter without its base model, which was {recorded}; {_ADVICE}")
    return recorded


def with_adapter(base: Checkpoint, adapter: Checkpoint, alpha: int | None) -> Checkpoint:
    """Join the two into one model. Given `alpha`, the adapter's products are added to the weights that they adapt."""
    tensors = dict(base.tensors)
    if any(name.startswith("encoder.encoder_") for name in adapter.tensors):
        tensors = as_two_towers(tensors, base.path)
    if "task" in adapter.about:  # Its head replaces any other task's.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(HEAD_PREFIXES[1:])}
    tensors |= adapter.tensors
    for layer in dict.fromkeys(name.rpartition(".")[0] for name in adapter.tensors if is_adapter_key(name)):
        weight, down, up = (tensors.get(f"{layer}.{part}") for part in ("weight", "lora_A", "lora_B"))
        if weight is None or down is None or up is None or weight.shape != (len(up), down.shape[-1]):
            raise InputError(f"{adapter.path}: its adapter of {layer} does not fit the model")
        if alpha is not None:
            tensors[f"{layer}.weight"] = weight.float() + alpha / len(down) * up.float() @ down.float()
            del tensors[f"{layer}.lora_A"], tensors[f"{layer}.lora_B"]
    return Checkpoint(adapter.path, tensors, _about(base.about, adapter.about, is_merged=alpha is not None))


def _about(base: CheckpointAbout, adapter: CheckpointAbout, is_merged: bool) -> CheckpointAbout:
    own = "task" in adapter or not base or adapter.get("config", {}).get("encoder") == "dual"
    about = (adapter if own else base).copy()
    if is_merged and "config" in about:
        about["config"] = about["config"] | {"use_lora": False}
    about.pop("base", None)
    return about
