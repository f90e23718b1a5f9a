"""Where a model's config, tokenizer and weights come from: nowhere, a checkpoint, or a saved run."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch

from tencentpretrain.checkpoint import Checkpoint, load_weights, read_checkpoint
from tencentpretrain.config import ModelConfig, OptimConfig, Settings
from tencentpretrain.config.options import Config
from tencentpretrain.data.order import Order
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import ADAPTER_SETTINGS
from tencentpretrain.model import Model
from tencentpretrain.model_builder import build_model
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.tokenizers.loading import Stored
from tencentpretrain.training.run_files import State

logger = logging.getLogger(__name__)

# These say what to do now, so a resumed run does not inherit them.
_OF_THE_MOMENT = ("output_model_path", "resume", "resume_from_checkpoint", "overwrite", "stop_at_step", "dry_run")
# Changing these does not make stored weights mean something else.
_FREE_TO_CHANGE: tuple[str, ...] = (
    "target",
    "dropout",
    "labels_num",
    "decoder",
    "prefix_lm_loss",
    "label_smoothing",
    "ignore_index",
)
_FREE_TO_CHANGE += ("pooling", *ADAPTER_SETTINGS)
# A resumed run may change these, with a warning.
_SHAPE_THE_RUN = ("learning_rate", "scheduler", "warmup", "lr_decay", "weight_decay", "max_grad_norm", "precision")
_SET_THE_LENGTH = ("total_steps", "epochs_num")


class Start:
    """Creating one lets `settings` inherit from the stored file."""

    def __init__(self, settings: Settings, path: str | None, state: State | None = None) -> None:
        self.settings, self.state = settings, state
        self.checkpoint: Checkpoint | None = None
        if state is not None:
            settings.inherit(state.settings, state.path)
            settings.mark_needless(["pretrained_model_path", "deep_init"], "the weights come from the saved state")
            self.checkpoint = Checkpoint(state.path, state.weights, state.about)
        elif path is not None:
            self.checkpoint = read_checkpoint(path)
            if self.checkpoint.is_adapter:
                raise InputError(
                    f"{path}: is a LoRA adapter without its base model; pretrain.py takes the base as "
                    "--pretrained_model_path and this file as --lora_pretrained_model_path"
                )
            settings.inherit(self.about.get("config", {}) | self.about.get("settings", {}), path)
            settings.mark_needless(["deep_init"], "the weights come from a checkpoint")
        if self.checkpoint is None:
            settings.mark_needless(["allow_partial_load"], "no checkpoint is loaded")
        if not self.about:
            settings.read_config_file()

    @property
    def about(self) -> Mapping[str, Any]:
        return self.checkpoint.about if self.checkpoint else {}

    @property
    def stored(self) -> Stored:
        return self.checkpoint and self.checkpoint.path, self.about

    def model_config(self, tokenizer: Tokenizer, tgt_tokenizer: Tokenizer | None = None, **decided: Any) -> ModelConfig:
        sizes = {"vocab_size": len(tokenizer), "tgt_vocab_size": tgt_tokenizer and len(tgt_tokenizer)}
        sizes["pad_id"] = tokenizer.pad_id
        self.settings.mark_needless(sizes, "the tokenizer decides that")
        config = self.settings.build(ModelConfig, **sizes, **decided)
        if "transformer" not in (config.encoder, config.decoder):
            self.settings.mark_needless(["checkpoint_activations", "compile"], "there are no transformer layers")
        current = config.to_dict()
        for name, stored in self.about.get("config", {}).items():
            if current.get(name) != stored and name not in _FREE_TO_CHANGE and self.settings.is_given(name):
                logger.warning("%s overrides the checkpoint's %s", self.settings.describe(name), json.dumps(stored))
        return config

    def model(
        self, config: ModelConfig, seed: int, deep_init: bool = False, fresh_heads: Collection[str] = ()
    ) -> Model:
        torch.manual_seed(seed)
        model = build_model(config, initialize=self.checkpoint is None, deep_init=deep_init)
        if self.checkpoint is not None:
            load_weights(model, self.checkpoint, True, self.settings["allow_partial_load"], fresh_heads)
            self.checkpoint = Checkpoint(self.checkpoint.path, {}, self.about)  # Unmaps the file.
        return model

    def identity(self, order: Order, optim: OptimConfig, model: ModelConfig) -> dict[str, Any]:
        """What no resumed run may change, besides its data."""
        batch = {"global batch (batch_size x accumulation_steps x processes)": order.global_batch}
        return batch | {"seed": order.seed, "optimizer": optim.optimizer} | model.to_dict()

    def check_resumable(self, identity: Mapping[str, Any]) -> None:
        if self.state is None:
            return
        for name, now in identity.items():
            if (before := self.state.identity.get(name, now)) != now:
                raise InputError(f"{self.state.path}: cannot be resumed with another {name}: was {before}, is {now}")
        for name in (*_SHAPE_THE_RUN, *_SET_THE_LENGTH):
            if name in self.state.settings and self.state.settings[name] != self.settings[name]:
                logger.warning(
                    "%s replaces the saved run's %s", self.settings.describe(name), self.state.settings[name]
                )


def inheritable(*configs: Config) -> dict[str, Any]:
    """The settings that `--resume` takes over when the command leaves them out."""
    values = {name: value for config in configs for name, value in config.to_dict().items()}
    return {name: value for name, value in values.items() if name not in _OF_THE_MOMENT}
