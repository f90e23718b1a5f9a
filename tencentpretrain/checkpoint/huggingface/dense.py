"""sentence-transformers' Dense modules, in and out."""

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.huggingface.unmet import spell, unmet_keys
from tencentpretrain.checkpoint.keys import DENSE
from tencentpretrain.checkpoint.torch_file import read_tensors
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import fetch
from tencentpretrain.files.json_text import read_object

MOST_MODULES = 8
VECTOR_NAMES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_CLASSES = {
    "linear": "linear.Identity",
    **{name.lower(): f"activation.{name}" for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
_KEYS = ("in_features", "out_features", "bias", "activation_function")


def folder_of(number: int) -> str:
    """Name the folder of a Dense module, of which the first follows the transformer and the pooling."""
    return f"{2 + number}_Dense"


def read_configs(folders: Sequence[Path]) -> tuple[dict[str, Any], list[str]]:
    """Return our settings for the modules in these folders, and what we cannot honour of them."""
    ours = {spelling.rpartition(".")[2]: name for name, spelling in _CLASSES.items()}
    sizes, acts, faults = [], [], []
    for theirs in (read_object(folder / "config.json") for folder in folders):
        activation = str(theirs.get("activation_function", "torch.nn.Tanh"))
        act = ours.get(activation.rpartition(".")[2]) if activation.startswith("torch.nn.") else None
        if act is None:
            faults.append(spell("activation_function", activation))
        faults += unmet_keys(theirs, _KEYS, VECTOR_NAMES)
        sizes.append(theirs.get("out_features"))
        acts.append(act)
    return {"dense_sizes": sizes, "dense_acts": acts} if folders else {}, faults


def read_weights(name: str | Path, folders: Sequence[str], widths: Sequence[Any]) -> dict[str, Tensor]:
    """Return the modules' tensors under our names. `widths` begins with that of the pooled vector."""
    tensors = {}
    for number, folder in enumerate(folders):
        files = [f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"]
        paths = (fetch(name, [glob.escape(file)]) / file for file in files)
        stored = next((read_tensors(path) for path in paths if path.is_file()), {})
        shape = (widths[number + 1], widths[number])
        if "linear.weight" not in stored or stored["linear.weight"].shape != shape:
            raise InputError(f"{name}: {folder} lacks weights of shape {[*shape]}, which its config.json calls for")
        tensors[f"{DENSE}.{number}.weight"] = stored["linear.weight"]
        tensors[f"{DENSE}.{number}.bias"] = stored.get("linear.bias", torch.zeros(shape[0]))
    return tensors


def their_modules(sentence: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[tuple[Any, dict[str, Tensor]]]:
    """Return the config and the weights of each module."""
    modules = []
    for number, act in enumerate(sentence.get("dense_acts", ())):
        if act not in _CLASSES:
            raise InputError(f"sentence-transformers has no Dense module with dense_acts {act}")
        weights = {f"linear.{part}": tensors[f"{DENSE}.{number}.{part}"] for part in ("weight", "bias")}
        outputs, inputs = weights["linear.weight"].shape
        config = dict(zip(_KEYS, (inputs, outputs, True, f"torch.nn.modules.{_CLASSES[act]}"), strict=True))
        modules.append((config, weights))
    return modules
