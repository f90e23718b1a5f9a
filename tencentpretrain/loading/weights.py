"""Build a model and fill it with the weights of its source."""

from collections.abc import Collection
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from tencentpretrain.checkpoint import load_weights
from tencentpretrain.config import ModelConfig
from tencentpretrain.encoders import Encoder
from tencentpretrain.errors import InputError
from tencentpretrain.loading.heads import has_other_head, with_twin_head
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.model import Model
from tencentpretrain.model_builder import build_model
from tencentpretrain.targets.pooled import PooledTarget
from tencentpretrain.targets.sequence import ClsTarget

_CLASSIFIERS = ("cls", "classifier")


def starting_model(
    source: ModelSource, config: ModelConfig, seed: int, deep_init: bool = False, fresh_heads: Collection[str] = ()
) -> Model:
    """Build a model to train. What the source lacks, and the `fresh_heads`, are drawn from the seed."""
    torch.manual_seed(seed)
    if has_other_head(source, config):
        fresh_heads = [*fresh_heads, *_CLASSIFIERS]
    model = build_model(config, initialize=source.checkpoint is None, deep_init=deep_init)
    if source.checkpoint is not None:
        checkpoint = replace(source.checkpoint, tensors=with_twin_head(source, config, fresh_heads))
        load_weights(model, checkpoint, True, source.settings["allow_partial_load"], fresh_heads)
        source.checkpoint = replace(source.checkpoint, tensors={})  # Unmaps the file.
    if isinstance(model.encoder, nn.ModuleDict):
        for side, encoder in enumerate(model.encoder.values()):
            cast(Encoder, encoder).check_pooling(config.side(side).pooling)
    for head in model.targets.values():
        if isinstance(head, ClsTarget | PooledTarget) and isinstance(model.encoder, Encoder):
            model.encoder.check_pooling(head.pooling if isinstance(head, ClsTarget) else config.pooling)
    return model


def trained_model(source: ModelSource, config: ModelConfig) -> Model:
    """Build a model to run, of which every head must be in the file."""
    assert source.checkpoint is not None
    if has_other_head(source, config) and any(name in _CLASSIFIERS for name in config.target):
        kind = source.settings.describe("cls_head")
        raise InputError(f"{source.checkpoint.path}: its head is not of the kind {kind}")
    model = build_model(config, initialize=False)
    load_weights(model, source.checkpoint, allow_partial=source.settings["allow_partial_load"])
    return model.eval()
