"""A VQGAN of taming-transformers as the arguments and weights of diffusers' VQModel, which has the same layers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.checkpoint.torch_file import read_torch_file
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.text import TextFile

_NAMES = [
    (r"\.mid\.block_1", ".mid_block.resnets.0"),
    (r"\.mid\.block_2", ".mid_block.resnets.1"),
    (r"\.mid\.attn_1", ".mid_block.attentions.0"),
    (r"\.down\.", ".down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.attn\.", ".attentions."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm\.", ".group_norm."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.proj_out\.", ".to_out.0."),
    (r"^quantize\.embed\.", "quantize.embedding."),
]
_PARTS = ("encoder.", "decoder.", "quantize.", "quant_conv.", "post_quant_conv.")
# Lightning's checkpoints mention classes of these packages beside the weights.
_HARMLESS_PACKAGES = ("pytorch_lightning.", "lightning.", "omegaconf.", "argparse.Namespace")


class _Inert:
    """Stands in for such a class, and does nothing with what it is given."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


def read_taming(model_path: str, config_path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the arguments and weights of a VQModel that computes the same as this VQGAN."""
    arguments = _read_config(config_path)
    content = _read_lightning(model_path)
    stored = content.get("state_dict", content)
    depth, tensors = len(arguments["block_out_channels"]), {}
    for name, tensor in stored.items() if isinstance(stored, Mapping) else ():
        name = str(name).removeprefix("first_stage_model.")
        if name.startswith(_PARTS) and isinstance(tensor, Tensor):
            # Their decoder numbers its levels from the output.
            name = re.sub(r"\.up\.(\d+)", lambda level: f".up_blocks.{depth - 1 - int(level[1])}", name)
            for old, new in _NAMES:
                name = re.sub(old, new, name)
            tensors[name] = tensor.flatten(1) if ".to_" in name and tensor.dim() == 4 else tensor
    return arguments, tensors


def _read_lightning(path: str) -> Mapping[str, Any]:
    try:
        mentioned = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # The reader below says what is wrong with the file.
        mentioned = []
    stand_ins = [(type("Inert", (_Inert,), {}), name) for name in mentioned if name.startswith(_HARMLESS_PACKAGES)]
    with torch.serialization.safe_globals([*stand_ins]):
        return read_torch_file(path, "VQGAN checkpoint")


def _read_config(path: str) -> dict[str, Any]:
    yaml = import_extra("yaml", "vision", "--vqgan_config_path")
    try:
        params = yaml.safe_load(TextFile(Path(path)).text())["model"]["params"]
        params = params["first_stage_config"]["params"] if "first_stage_config" in params else params
        shape = params["ddconfig"]
        widths = [shape["ch"] * factor for factor in shape["ch_mult"]]
        resolutions = [shape["resolution"] >> level for level in range(len(widths))]
        kinds = ["Attn" if resolution in shape["attn_resolutions"] else "" for resolution in resolutions]
        return {
            "in_channels": shape["in_channels"],
            "out_channels": shape["out_ch"],
            "down_block_types": [f"{kind}DownEncoderBlock2D" for kind in kinds],
            "up_block_types": [f"{kind}UpDecoderBlock2D" for kind in reversed(kinds)],
            "block_out_channels": widths,
            "layers_per_block": shape["num_res_blocks"],
            "latent_channels": shape["z_channels"],
            "num_vq_embeddings": params["n_embed"],
            "vq_embed_dim": params["embed_dim"],
        }
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise InputError(f"{path}: is no config of a taming-transformers VQGAN: {cause}") from error
