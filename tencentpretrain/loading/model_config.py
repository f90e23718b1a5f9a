"""Settle the architecture from the settings, the tokenizer and the stored model."""

import itertools
import json
import logging
from collections.abc import Sequence
from typing import Any

from tencentpretrain.config import ModelConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.targets import str2target
from tencentpretrain.targets.language_model import TokenTarget
from tencentpretrain.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# A model of one tower that becomes two changes these, and its weights still mean the same.
_OF_TOWERS = (
    *("embedding", "encoder", "stream_0", "stream_1", "tie_weights", "remove_dual_layernorm"),
    *("biencoder_shared_query_context_model", "biencoder_projection_dim", "retriever_temperature"),
)


def settle_model_config(
    source: ModelSource, tokenizer: Tokenizer, tgt_tokenizer: Tokenizer | None = None, **decided: Any
) -> ModelConfig:
    """Return the architecture, with the tokenizers' sizes and with what the command has `decided`."""
    settings, stored = source.settings, source.stored_config
    sizes = {"vocab_size": len(tokenizer), "tgt_vocab_size": tgt_tokenizer and len(tgt_tokenizer)}
    if (rows := stored.get("vocab_size") or 0) > len(tokenizer):
        # Published models often have spare rows. Their two sides share one table.
        sizes = {"vocab_size": rows, "tgt_vocab_size": tgt_tokenizer and stored.get("tgt_vocab_size")}
    elif codes := decided.get("image_tokenizer", settings["image_tokenizer"]):
        sizes["vocab_size"] = len(tokenizer) + codes.get("image_vocab_size", 0)
    settings.mark_needless([*sizes, "pad_id"], "the tokenizer decides that")
    if not {"ict", "vector"} & set(decided.get("target", settings["target"])):
        decided |= {"dense_sizes": (), "dense_acts": ()}
    config = settings.build(ModelConfig, pad_id=tokenizer.pad_id, **sizes, **decided)
    _mark_idle_settings(settings, config)
    if config.alibi_position_embedding and source.checkpoint and not source.about:
        logger.warning("The original never applied ALiBi; if it trained this model, add --no_alibi_position_embedding")
    _warn_of_overrides(source, config)
    return config


def check_inputs(config: ModelConfig, given: Sequence[str], reader: str) -> None:
    """Refuse a model that cannot take what `reader` feeds it: a ModelConfig.input_kind, or one for each side."""
    own = [side.input_kind for side in config.sides]
    for kind, wanted in zip(own, itertools.cycle(given)):
        if kind != wanted:
            wanted, kind = (name.replace("text", "word") for name in (wanted, kind))
            raise InputError(f"{reader} needs the embedding {wanted}, but this model has {kind}")
    if len(given) > len(own):
        raise InputError(f"{reader} needs the dual encoder")


def _mark_idle_settings(settings: Settings, config: ModelConfig) -> None:
    settings.note_decided({"target": config.target, "encoder": config.encoder})
    targets = [str2target[name] for name in config.target]
    if not any(target.compares_examples for target in targets):
        settings.mark_needless(["contrastive_chunk_size"], "this loss has no negatives")
    if config.retriever_temperature:
        settings.mark_needless(["retriever_score_scaling"], "retriever_temperature scales the scores")
    if "transformer" not in (config.decoder, *(side.encoder for side in config.sides)):
        idle = ["checkpoint_activations"]
        if not any(issubclass(target, TokenTarget) for target in targets):
            idle += ["compile", "fast_paths"]
        settings.mark_needless(idle, "there are no transformer layers")
    if config.label_smoothing is None:
        settings.mark_needless(["ignore_index"], "used only with label_smoothing")


def _warn_of_overrides(source: ModelSource, config: ModelConfig) -> None:
    settings, current, options = source.settings, config.to_dict(), options_of(ModelConfig)
    gains_towers = config.encoder == "dual" and source.stored_config.get("encoder") != "dual"
    for name, stored in source.stored_config.items():
        if name not in options or options[name].free_to_change or (gains_towers and name in _OF_TOWERS):
            continue
        if settings.is_given(name) and stored not in (current[name], settings[name]):
            logger.warning("%s overrides the checkpoint's %s", settings.describe(name), json.dumps(stored))
