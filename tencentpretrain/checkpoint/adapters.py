"""A LoRA adapter and the model that it adapts."""

from pathlib import Path
from typing import cast

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.keys import HEAD_PREFIXES, WORDS, as_two_towers
from tencentpretrain.checkpoint.new_tokens import with_new_tokens
from tencentpretrain.checkpoint.peft import is_peft, peft_base_name, read_peft
from tencentpretrain.checkpoint.weights import Checkpoint, fingerprint_of, read_checkpoint
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import absolute_name
from tencentpretrain.layers.lora import is_adapter_key

_OF_THE_TOKENS = ("tokenizer", "new_tokens", "token_ids", "generation")
_ADVICE = "name the base here, and this file as --lora_pretrained_model_path"


def describe_base(base: Checkpoint) -> dict[str, str]:
    """Return what an adapter records of its base model: where it is, and a fingerprint of its body."""
    body = {name: tensor for name, tensor in base.tensors.items() if not name.startswith(HEAD_PREFIXES)}
    return {"path": absolute_name(base.path), "fingerprint": fingerprint_of(body)}


def read_with_adapter(path: str, adapter_path: str | None, finds_base: bool) -> tuple[Checkpoint, Checkpoint | None]:
    """Read a model and its adapter, if it has one. With `finds_base`, `path` may be an adapter that knows its base."""
    may_find_base = finds_base and not adapter_path
    if is_peft(path):
        if not (may_find_base and (named := peft_base_name(path))):
            raise InputError(f"{path}: is a LoRA adapter without its base model; {_ADVICE}")
        return read_with_adapter(named, path, finds_base=False)
    base = read_checkpoint(path)
    if base.is_adapter:
        if not (may_find_base and "base" in base.about):
            raise InputError(f"{path}: is a LoRA adapter without its base model; {_ADVICE}")
        return read_base(base), base
    if adapter_path is None:
        return base, None
    if is_peft(adapter_path):
        adapter = read_peft(adapter_path, base)
        return base, Checkpoint(adapter.path, adapter.tensors, adapter.about | {"base": describe_base(base)})
    adapter = read_checkpoint(adapter_path)
    if not adapter.is_adapter:
        raise InputError(f"{adapter.path}: is not a LoRA adapter")
    _check_base(adapter, base)
    return base, adapter


def read_base(adapter: Checkpoint, path: str | None = None) -> Checkpoint:
    """Read the base that an adapter records, at `path` if that is given, and refuse other weights."""
    base = read_checkpoint(path or _find_base(adapter.path, adapter.about["base"]["path"]))
    _check_base(adapter, base)
    return base


def _check_base(adapter: Checkpoint, base: Checkpoint) -> None:
    known = adapter.about.get("base")
    if known and known["fingerprint"] != describe_base(base)["fingerprint"]:
        origin = known["path"]
        raise InputError(f"{adapter.path}: adapts other weights than those of {base.path}; it was trained on {origin}")


def _find_base(path: Path, recorded: str) -> str:
    beside = path.with_name(Path(recorded).name)  # The two may have moved together.
    for candidate in (Path(recorded), beside):
        if candidate.exists():
            return str(candidate)
    if not recorded.startswith("hf:"):
        advice = "name it as --pretrained_model_path" if path.is_dir() else _ADVICE
        raise InputError(f"{path}: is a LoRA adapter without its base model, which was {recorded}; {advice}")
    return recorded


def with_adapter(base: Checkpoint, adapter: Checkpoint, alpha: int | None) -> Checkpoint:
    """Join the two into one model. Given `alpha`, the adapter's products are added to the weights that they adapt."""
    tensors = with_new_tokens(base.tensors, adapter.about.get("new_tokens", ()))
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
    about = _about(base.about, adapter.about, is_merged=alpha is not None)
    if "new_tokens" in adapter.about:
        about["config"] = about["config"] | {"vocab_size": len(tensors[f"{WORDS}.weight"])}
    return Checkpoint(adapter.path, tensors, about)


def _about(base: CheckpointAbout, adapter: CheckpointAbout, is_merged: bool) -> CheckpointAbout:
    own = "task" in adapter or not base or adapter.get("config", {}).get("encoder") == "dual"
    about = (adapter if own else base).copy()
    # One from peft may bring a chat template, with its tokens.
    about |= cast(CheckpointAbout, {key: value for key, value in adapter.items() if key in _OF_THE_TOKENS})
    if is_merged:
        about.pop("new_tokens", None)
    if is_merged and "config" in about:
        about["config"] = about["config"] | {"use_lora": False}
    about.pop("base", None)
    return about
