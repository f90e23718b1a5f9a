"""Images to codes and back, with a frozen VQModel of diffusers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.keys import list_names
from tencentpretrain.checkpoint.taming import read_taming
from tencentpretrain.checkpoint.torch_file import read_tensors
from tencentpretrain.checkpoint.weights import fingerprint_of, read_checkpoint
from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.hub import absolute_name, fetch
from tencentpretrain.files.json_text import read_object
from tencentpretrain.targets.vq import new_vq_model

STORED_PREFIX = "target.vq.vq."
"""The names of the weights that train_image_tokenizer.py saves begin with this."""
_KEYS = ("image_vocab_size", "frame_size", "is_gumbel", "is_transformer")  # The files themselves show the last two.


class ImageTokenizer:
    """An image tokenizer turns each square of pixels into a code of a frozen VQ model, and back."""

    def __init__(self, model_path: str, config_path: str | None) -> None:
        self.path, self.config_path = model_path, config_path
        arguments, tensors = read_taming(model_path, config_path) if config_path else _read(model_path)
        self.fingerprint = fingerprint_of(tensors)
        # A Gumbel VQGAN scores the codes with a layer, instead of by distance.
        scorer_names = ("quantize.proj.weight", "quantize.proj.bias")
        self._scorer = [tensors.pop(name).float() for name in scorer_names if name in tensors]
        try:
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                self._model = new_vq_model(arguments).requires_grad_(False).eval()
            missing, extra = self._model.load_state_dict(tensors, strict=False)
        except (RuntimeError, ValueError, TypeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{model_path}: is at odds with its config: {cause}") from error
        if missing or extra:
            raise InputError(f"{model_path}: is at odds with its config in {list_names([*missing, *extra])}")
        self.size: int = self._model.config.num_vq_embeddings
        self.channels: int = self._model.config.in_channels
        self.stride: int = 2 ** (len(self._model.config.block_out_channels) - 1)
        """One code covers this many pixels along each side."""

    def model_setting(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Return the model's `image_tokenizer` setting, after checking the one that its config gives."""
        for key, value in (given or {}).items():
            if key not in _KEYS:
                raise InputError(f"image_tokenizer has the unknown key {key!r}{suggest(key, _KEYS)}")
            if key == "image_vocab_size" and value != self.size:
                raise InputError(f"{self.path}: has {self.size} codes, but the config's image_vocab_size is {value}")
        return {"image_vocab_size": self.size, "frame_size": self.stride}

    def grid(self, height: int, width: int, channels: int) -> tuple[int, int]:
        """Return the rows and columns of codes in such an image, or refuse a shape that does not fit."""
        if height % self.stride or width % self.stride or channels != self.channels:
            raise InputError(
                f"{self.path}: takes {self.channels} channels in squares of {self.stride}, but the model's images have "
                f"{channels} and are {height} x {width}"
            )
        return height // self.stride, width // self.stride

    def about(self) -> CheckpointAbout:
        """Return what a checkpoint records of this tokenizer: where its files are, and its fingerprint."""
        model = absolute_name(self.path)
        config = absolute_name(self.config_path) if self.config_path else self.config_path
        return {"vqgan": {"model_path": model, "config_path": config, "fingerprint": self.fingerprint}}

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Turn bytes [B, C, h, w] into codes [B, rows * columns], row by row."""
        model = self._model.to(pixels.device)
        with torch.autocast(pixels.device.type, enabled=False):  # Rounding would change the codes.
            latents = model.encode(pixels / 127.5 - 1).latents
            if self._scorer:
                weight, bias = (part.to(pixels.device) for part in self._scorer)
                return F.conv2d(latents, weight, bias).argmax(1).flatten(1)
            return model.quantize(latents)[2][2].view(len(pixels), -1)

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        """Turn codes [B, rows, columns] into bytes [B, C, h, w]."""
        model = self._model.to(codes.device)
        latents = model.quantize.embedding(codes).permute(0, 3, 1, 2)
        pixels = model.decoder(model.post_quant_conv(latents), latents if model.config.norm_type == "spatial" else None)
        return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).byte()


def _read(path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (path.startswith("hf:") or Path(path).is_dir()):
        advice = "a taming-transformers checkpoint also needs --vqgan_config_path"
        if Path(path).suffix == ".ckpt" or "vq_arguments" not in (checkpoint := read_checkpoint(path)).about:
            raise InputError(f"{path}: is not from train_image_tokenizer.py; {advice}")
        tensors = {name.removeprefix(STORED_PREFIX): tensor for name, tensor in checkpoint.tensors.items()}
        return checkpoint.about["vq_arguments"], tensors
    # A pipeline keeps its VQModel in a subfolder.
    root = fetch(path, ["*config.json"])
    files = sorted(root.glob("**/config.json"))
    configs = (file for file in files if read_object(file).get("_class_name") == "VQModel")
    if (config := next(configs, None)) is None:
        raise InputError(f"{path}: holds no VQModel of diffusers")
    for suffix in ("safetensors", "bin"):
        name = config.relative_to(root).with_name(f"diffusion_pytorch_model.{suffix}")
        if (file := fetch(path, [str(name)]) / name).is_file():
            old_names = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}
            tensors = dict(read_tensors(file))
            for old, new in old_names.items():
                tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
            return read_object(config), tensors
    raise InputError(f"{path}: holds no diffusion_pytorch_model.safetensors")
