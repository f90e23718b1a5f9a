"""Where a model's config, tokenizer and weights come from: nowhere, a checkpoint, or a saved run."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from torch import nn

from tencentpretrain.checkpoint import Checkpoint, load_weights
from tencentpretrain.checkpoint.adapters import describe_base, read_with_adapter, with_adapter
from tencentpretrain.checkpoint.state import State
from tencentpretrain.config import ModelConfig, Settings
from tencentpretrain.config.options import options_of
from tencentpretrain.encoders import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import ADAPTER_SETTINGS
from tencentpretrain.loading.tokenizer import Stored
from tencentpretrain.model import Model
from tencentpretrain.model_builder import build_model
from tencentpretrain.targets import str2target
from tencentpretrain.targets.language_model import TokenTarget
from tencentpretrain.targets.pooled import PooledTarget
from tencentpretrain.targets.sequence import SequenceTarget
from tencentpretrain.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# Changing these does not make stored weights mean something else.
FREE_TO_CHANGE = {"target", "dropout", "labels_num", "decoder", "pooling", *ADAPTER_SETTINGS}
FREE_TO_CHANGE |= {"prefix_lm_loss", "label_smoothing", "ignore_index"}
FREE_TO_CHANGE |= {"image_height", "image_width", "img_dim", "image_crop_scale", "specaugment", "max_audio_frames"}
FREE_TO_CHANGE |= {"labels_num_list", "crf_target", "cls_head"}
FREE_TO_CHANGE |= {"retriever_report_topk_accuracies", "retriever_score_scaling"}
_OF_TOWERS = {"embedding", "encoder", "stream_0", "stream_1", "tie_weights", "remove_dual_layernorm"}
_OF_TOWERS |= {"biencoder_shared_query_context_model", "biencoder_projection_dim", "retriever_temperature"}
_SENTENCE_TEMPERATURE = 0.05  # What sentence-transformers trains with.
_DRAW_WEIGHTS = ("deep_init", "init_method_std", "init_method_xavier_uniform", "zero_init_outputs")
_GIVE_WEIGHTS = ("pretrained_model_path", "lora_pretrained_model_path", *_DRAW_WEIGHTS)


class ModelSource:
    """Creating one lets `settings` inherit from the stored file."""

    def __init__(
        self,
        settings: Settings,
        path: str | None,
        state: State | None = None,
        trains_adapters: bool = False,
        finds_base: bool = False,
    ) -> None:
        self.settings = settings
        self.checkpoint: Checkpoint | None = None
        self._base: dict[str, str] | None = None
        if state is not None:
            settings.inherit(state.settings, state.path)
            settings.mark_needless(_GIVE_WEIGHTS, "the weights come from the saved state")
            config = {name: value for name, value in state.settings.items() if name in options_of(ModelConfig)}
            self.checkpoint = Checkpoint(state.path, state.weights, {**state.about, "config": config})
            self._base = state.about.get("base")
        elif path is not None:
            self.checkpoint = self._read(path, trains_adapters, finds_base)
            settings.mark_needless(_DRAW_WEIGHTS, "the weights come from a checkpoint")
        elif adapter_path := settings["lora_pretrained_model_path"]:
            raise InputError(f"{adapter_path}: is an adapter without its base; add --pretrained_model_path")
        if self.checkpoint is None:
            settings.mark_needless(["allow_partial_load"], "no checkpoint is loaded")
        if not self.about:
            settings.read_config_file()

    @classmethod
    def trained(cls, settings: Settings, flag: str) -> "ModelSource":
        """For a command that only runs the model that `flag` names."""
        if settings[flag] is None:
            raise InputError(f"--{flag} is required")
        start = cls(settings, settings[flag], finds_base=True)
        if settings["use_lora"]:
            raise InputError("use_lora is for training; --lora_pretrained_model_path alone loads an adapter")
        return start

    def _read(self, path: str, trains_adapters: bool, finds_base: bool) -> Checkpoint:
        """A run that trains adapters goes on with a given one. Any other has it folded into the weights."""
        settings = self.settings
        checkpoint, adapter = read_with_adapter(path, settings["lora_pretrained_model_path"], finds_base)
        stored = adapter.about.get("config", {}) if adapter else {}
        adapting = {name: stored[name] for name in ADAPTER_SETTINGS if name in stored}
        adapting |= {"use_lora": trains_adapters} if adapter else {}
        settings.inherit(adapting, path)
        if settings["use_lora"]:
            self._base = describe_base(checkpoint)
        elif adapter:
            settings.mark_used(["lora_alpha"])
        if adapter:
            checkpoint = with_adapter(checkpoint, adapter, None if settings["use_lora"] else settings["lora_alpha"])
        settings.inherit(checkpoint.about.get("config", {}) | checkpoint.about.get("settings", {}) | adapting, path)
        return checkpoint

    @property
    def base(self) -> dict[str, Any]:
        """What a run's checkpoints record, if they are adapters."""
        return {"base": self._base} if self._base else {}

    @property
    def about(self) -> Mapping[str, Any]:
        return self.checkpoint.about if self.checkpoint else {}

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self.checkpoint.tensors if self.checkpoint else {}

    @property
    def stored(self) -> Stored:
        return self.checkpoint and self.checkpoint.path, self.about

    def towers(self, share: bool = False) -> dict[str, Any]:
        """What `model_config` must decide to give two towers. Settings that describe one describe both.

        With `share`, a model of one tower stays one unless the user says otherwise.
        """
        settings, stored, sentence = self.settings, self.about.get("config", {}), self.about.get("sentence")
        if sentence:
            cosine = {"retriever_temperature": _SENTENCE_TEMPERATURE} if sentence["normalize"] else {}
            settings.inherit(sentence | cosine, self.stored[0])
        is_dual, megatron_name = settings["encoder"] == "dual", "biencoder_shared_query_context_model"
        # In a model of one tower, tie_weights is about the output layer.
        is_shared = stored["tie_weights"] if stored.get("encoder") == "dual" else share or bool(sentence)
        if settings.is_typed("tie_weights") or (is_dual and settings.is_given("tie_weights")):
            is_shared = settings["tie_weights"]
        if settings.is_given(megatron_name) and (
            settings.is_typed(megatron_name) or not settings.is_typed("tie_weights")
        ):
            is_shared = settings[megatron_name]
        decided: dict[str, Any] = {"tie_weights": is_shared, megatron_name: is_shared}
        if (
            settings.is_typed("retriever_score_scaling")
            and not settings.is_typed("retriever_temperature")
            and settings["retriever_score_scaling"]
        ):
            decided["retriever_temperature"] = None
        if not is_dual:
            tower = {"embedding": list(settings["embedding"]), "encoder": settings["encoder"]}
            decided |= {"embedding": ("dual",), "encoder": "dual", "stream_0": tower, "stream_1": tower}
            decided |= {"remove_dual_layernorm": True, "decoder": None}
        return decided

    def model_config(self, tokenizer: Tokenizer, tgt_tokenizer: Tokenizer | None = None, **decided: Any) -> ModelConfig:
        sizes = {"vocab_size": len(tokenizer), "tgt_vocab_size": tgt_tokenizer and len(tgt_tokenizer)}
        sizes["pad_id"] = tokenizer.pad_id
        if (rows := self.about.get("config", {}).get("vocab_size") or 0) > len(tokenizer):
            # Published models often have spare rows. Their two sides share one table.
            sizes |= {
                "vocab_size": rows,
                "tgt_vocab_size": tgt_tokenizer and self.about["config"].get("tgt_vocab_size"),
            }
        elif codes := decided.get("image_tokenizer", self.settings["image_tokenizer"]):
            sizes["vocab_size"] = len(tokenizer) + codes.get("image_vocab_size", 0)
        self.settings.mark_needless(sizes, "the tokenizer decides that")
        config = self.settings.build(ModelConfig, **sizes, **decided)
        self.settings.note_decided({"target": config.target, "encoder": config.encoder})
        if not any(str2target[name].compares_examples for name in config.target):
            self.settings.mark_needless(["contrastive_chunk_size"], "this loss has no negatives")
        if config.retriever_temperature:
            self.settings.mark_needless(["retriever_score_scaling"], "retriever_temperature scales the scores")
        sides = [config.side(0), config.side(1)] if config.encoder == "dual" else [config]
        if "transformer" not in (config.decoder, *(side.encoder for side in sides)):
            idle = ["checkpoint_activations"]
            if not any(issubclass(str2target[name], TokenTarget) for name in config.target):
                idle += ["compile", "fast_paths"]
            self.settings.mark_needless(idle, "there are no transformer layers")
        if config.label_smoothing is None:
            self.settings.mark_needless(["ignore_index"], "used only with label_smoothing")
        if config.alibi_position_embedding and self.checkpoint and not self.about:
            logger.warning(
                "The original never applied ALiBi; if it trained this model, add --no_alibi_position_embedding"
            )
        current, before = config.to_dict(), self.about.get("config", {})
        free = FREE_TO_CHANGE | (_OF_TOWERS if config.encoder == "dual" != before.get("encoder") else set())
        for name, stored in before.items():
            if (
                name not in free
                and self.settings.is_given(name)
                and stored not in (current.get(name), self.settings[name])
            ):
                logger.warning("%s overrides the checkpoint's %s", self.settings.describe(name), json.dumps(stored))
        return config

    def model(
        self, config: ModelConfig, seed: int, deep_init: bool = False, fresh_heads: Collection[str] = ()
    ) -> Model:
        torch.manual_seed(seed)
        if self._has_other_head(config):
            fresh_heads = [*fresh_heads, "cls", "classifier"]
        model = build_model(config, initialize=self.checkpoint is None, deep_init=deep_init)
        if self.checkpoint is not None:
            load_weights(model, self.checkpoint, True, self.settings["allow_partial_load"], fresh_heads)
            self.checkpoint = Checkpoint(self.checkpoint.path, {}, self.about)  # Unmaps the file.
        if isinstance(model.encoder, nn.ModuleDict):
            for side, encoder in enumerate(model.encoder.values()):
                cast(Encoder, encoder).check_pooling(config.side(side).pooling)
        for head in model.targets.values():
            if isinstance(head, SequenceTarget | PooledTarget) and isinstance(model.encoder, Encoder):
                model.encoder.check_pooling(head.pooling if isinstance(head, SequenceTarget) else config.pooling)
        return model

    def trained_model(self, config: ModelConfig) -> Model:
        """Every head must be in the file."""
        assert self.checkpoint is not None
        if self._has_other_head(config) and {"cls", "classifier"} & {*config.target}:
            raise InputError(
                f"{self.checkpoint.path}: its head is not of the kind {self.settings.describe('cls_head')}"
            )
        model = build_model(config, initialize=False)
        load_weights(model, self.checkpoint, allow_partial=self.settings["allow_partial_load"])
        return model.eval()

    def _has_other_head(self, config: ModelConfig) -> bool:
        """The kinds share the name and shape of their last layer, but not its meaning."""
        return (
            self.about.get("config", {}).get("cls_head", "tanh" if self.about else config.cls_head) != config.cls_head
        )
