"""Where a model's config, tokenizer and weights come from: nowhere, a checkpoint, or a saved run."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tencentpretrain.checkpoint import Checkpoint
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.adapters import describe_base, read_base, read_with_adapter, with_adapter
from tencentpretrain.checkpoint.layer_choice import with_layers
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.chat import TeacherConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import ADAPTER_SETTINGS
from tencentpretrain.loading.tokenizer import Stored

logger = logging.getLogger(__name__)

_DRAW_WEIGHTS = ("deep_init", "init_method_std", "init_method_xavier_uniform", "zero_init_outputs")
_GIVE_WEIGHTS = ("pretrained_model_path", "lora_pretrained_model_path", "teacher_layers", *_DRAW_WEIGHTS)
# What a model was trained with if its file is older than the setting. Only a new run leaves these behind.
_ONCE_IMPLIED: dict[str, Any] = {"image_background": "none"}


class ModelSource:
    """The checkpoint at `path`, or the saved `state`, or neither. Creating one adds what it stores to `settings`.

    The default config is read only if no stored model describes itself, and `choose_config` may then set another.
    With `trains_adapters` a given adapter is trained further, and with `finds_base` an adapter at `path` brings the
    base that it remembers.
    """

    def __init__(
        self,
        settings: Settings,
        path: str | None,
        state: State | None = None,
        trains_adapters: bool = False,
        finds_base: bool = False,
        choose_config: Callable[[Settings], None] | None = None,
    ) -> None:
        self.settings, self.is_resumed = settings, state is not None
        self.checkpoint: Checkpoint | None = None
        self._base: dict[str, str] | None = None
        if state is not None:
            settings.add(Source.STORED, {**_ONCE_IMPLIED, **state.settings}, state.path)
            settings.mark_needless(_GIVE_WEIGHTS, "the weights come from the saved state")
            config = {name: value for name, value in state.settings.items() if name in options_of(ModelConfig)}
            self.checkpoint = Checkpoint(state.path, state.weight_outlines(), {**state.about, "config": config})
            self._base = state.about.get("base")
            if self.checkpoint.is_adapter:
                self.checkpoint = self._with_frozen_weights(self.checkpoint, path)
        elif path is not None:
            self.checkpoint = self._read(path, trains_adapters, finds_base)
            settings.mark_needless(_DRAW_WEIGHTS, "the weights come from a checkpoint")
        elif adapter_path := settings["lora_pretrained_model_path"]:
            raise InputError(f"{adapter_path}: is an adapter without its base; add --pretrained_model_path")
        if self.checkpoint is None:
            settings.mark_needless(["allow_partial_load"], "no checkpoint is loaded")
        self.new_tokens: list[list[int]] = list(self.about.get("new_tokens", []))
        """Those that the model has beyond its base's."""
        if not self.about:
            if choose_config and not settings.is_typed("config_path"):
                choose_config(settings)
            settings.read_config_file()

    @classmethod
    def trained(cls, settings: Settings, flag: str) -> "ModelSource":
        """Open the model that `flag` names, for a command that only runs it."""
        if settings[flag] is None:
            raise InputError(f"--{flag} is required")
        source = cls(settings, settings[flag], finds_base=True)
        implied = {name: value for name, value in _ONCE_IMPLIED.items() if name not in source.stored_config}
        settings.add(Source.STORED, implied, settings[flag])
        if settings["use_lora"]:
            raise InputError("use_lora is for training; --lora_pretrained_model_path alone loads an adapter")
        return source

    def _read(self, path: str, trains_adapters: bool, finds_base: bool) -> Checkpoint:
        """A run that trains adapters goes on with a given one. Any other has it folded into the weights."""
        settings = self.settings
        checkpoint, adapter = read_with_adapter(path, settings["lora_pretrained_model_path"], finds_base)
        stored = adapter.about.get("config", {}) if adapter else {}
        adapting = {name: stored[name] for name in ADAPTER_SETTINGS if name in stored}
        if adapter:
            adapting["use_lora"] = trains_adapters
        settings.add(Source.STORED, adapting, path)
        if settings["use_lora"]:
            self._base = describe_base(checkpoint)
        elif adapter:
            settings.mark_used(["lora_alpha"])
        if adapter:
            checkpoint = with_adapter(checkpoint, adapter, None if settings["use_lora"] else settings["lora_alpha"])
        if layers := settings.build(TeacherConfig).teacher_layers:
            if settings["use_lora"]:
                raise InputError("--teacher_layers makes a new model, which --use_lora would not save")
            checkpoint = with_layers(checkpoint, layers)
        if settings.is_given("pooling"):
            checkpoint = _without_dense_modules(checkpoint)
        own = checkpoint.about.get("config", {}) | checkpoint.about.get("settings", {})
        settings.add(Source.STORED, own | adapting, path)
        return checkpoint

    def _with_frozen_weights(self, saved: Checkpoint, base_path: str | None) -> Checkpoint:
        """A LoRA run's state has only what it trains."""
        self.settings.mark_used(["pretrained_model_path"])
        base = read_base(saved, base_path)
        self._base = describe_base(base)
        return dataclasses.replace(saved, tensors=with_adapter(base, saved, alpha=None).tensors)

    @property
    def base(self) -> CheckpointAbout:
        """What a run's checkpoints record, if they are adapters."""
        if not self._base:
            return {}
        return {"base": self._base, "new_tokens": self.new_tokens} if self.new_tokens else {"base": self._base}

    def inherited(self, config: ModelConfig) -> CheckpointAbout:
        """Return what the stored model says of itself that still holds once it is trained further as `config`."""
        about: CheckpointAbout = {}
        if "token_ids" in self.about:
            about["token_ids"] = self.about["token_ids"]
        if "generation" in self.about:
            about["generation"] = self.about["generation"]
        if "sentence" in self.about:
            about["sentence"] = self.about["sentence"]
            if self.settings.is_given("pooling") and {"classifier", "cls"} & set(config.target):
                about["sentence"] = about["sentence"] | {"pooling": config.pooling}
            if about["sentence"].get("dense_sizes") and not config.dense_sizes:
                del about["sentence"]
                if config.has_only_language_heads:
                    about |= {
                        "lacks_sentence_modules": True,
                        "sentence_fault": "the Dense layers that its training left out",
                    }
        # Any other head gives the model a use, or vectors, of its own.
        if "sentence_fault" in self.about and config.has_only_language_heads:
            about |= {"lacks_sentence_modules": True, "sentence_fault": self.about["sentence_fault"]}
        return about

    def check_sentence_vectors(self) -> None:
        """Refuse a sentence model whose own vectors we cannot give, unless the user asks for other ones."""
        if self.about.get("lacks_sentence_modules") and not self.settings.is_given("pooling"):
            fault = self.about.get("sentence_fault", "a module of sentence-transformers")
            raise InputError(
                f"{self.stored[0]}: its vectors need {fault}, which cannot be imported; "
                "--pooling gives other vectors, from its transformer alone"
            )

    @property
    def about(self) -> CheckpointAbout:
        """What the stored file says about itself; empty for the original's files."""
        return self.checkpoint.about if self.checkpoint else {}

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The stored weights by name, until a model has taken them."""
        return self.checkpoint.tensors if self.checkpoint else {}

    @property
    def stored(self) -> Stored:
        """The file and what it says about itself, as `choose_tokenizer` takes them."""
        return self.checkpoint and self.checkpoint.path, self.about

    @property
    def stored_config(self) -> Mapping[str, Any]:
        """The architecture that the stored file records; empty for the original's files."""
        return self.about.get("config", {})

    @property
    def described(self) -> ModelConfig:
        """The model as the settings describe it now, before the command decides its heads and sizes."""
        return self.settings.build(ModelConfig)


def _without_dense_modules(checkpoint: Checkpoint) -> Checkpoint:
    """Imported ones were trained for one pooling, so another gives vectors from the transformer alone."""
    about = checkpoint.about.copy()
    if about.get("sentence", {}).get("dense_sizes") and not about["config"].get("dense_sizes"):
        logger.info("%s: with --pooling, its Dense modules are left out", checkpoint.path)
        del about["sentence"]
    return dataclasses.replace(checkpoint, about=about)
