"""From a config to a model: assembly, weight tying and initialisation."""

import dataclasses
import math

import torch
from torch import nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.decoders import str2decoder
from tencentpretrain.embeddings import DualEmbedding, Embedding
from tencentpretrain.encoders import str2encoder
from tencentpretrain.errors import InputError
from tencentpretrain.layers.lora import is_adapter_key
from tencentpretrain.layers.norms import Gain, RMSNorm, StandardNorm
from tencentpretrain.model import Model
from tencentpretrain.runtime.memory import check_model_fits
from tencentpretrain.runtime.shards import full_shape, whole
from tencentpretrain.targets import str2target
from tencentpretrain.targets.language_model import TokenTarget

_NORMS = (StandardNorm, RMSNorm, Gain, nn.LayerNorm)


def build_model(config: ModelConfig, initialize: bool = True, deep_init: bool = False) -> Model:
    """Assemble a model. Without `initialize`, weights keep torch's defaults, as a new head beside a checkpoint does."""
    check_model_fits(config)
    embedding: nn.Module
    encoder: nn.Module
    if config.encoder == "dual":
        embedding, encoder = DualEmbedding(config), _build_dual_encoder(config)
    else:
        embedding, encoder = Embedding(config, config.embedding), str2encoder[config.encoder](config)
    tgt_embedding = decoder = None
    if config.decoder is not None:
        target_side = dataclasses.replace(config, vocab_size=config.tgt_vocab_size or config.vocab_size)
        tgt_embedding, decoder = Embedding(target_side, config.tgt_embedding), str2decoder[config.decoder](config)
    targets = {name: str2target[name](config) for name in config.target}
    model = Model(config, embedding, encoder, tgt_embedding, decoder, targets)
    _tie_word_tables(model)
    if initialize:
        _initialize(model, deep_init)
    if config.use_lora:
        _freeze_all_but_adapters(model)
    return model


def _build_dual_encoder(config: ModelConfig) -> nn.ModuleDict:
    first, second = config.side(0), config.side(1)
    if config.tie_weights and dataclasses.replace(second, pooling=first.pooling) != first:
        raise InputError("tie_weights makes both sides of a dual model one, but stream_0 and stream_1 differ")
    encoder = str2encoder[first.encoder](first)
    other = encoder if config.tie_weights else str2encoder[second.encoder](second)
    return nn.ModuleDict({"encoder_0": encoder, "encoder_1": other})


def _tie_word_tables(model: Model) -> None:
    config = model.config
    source = model.embedding.word_table if isinstance(model.embedding, Embedding) else None
    target = model.tgt_embedding.word_table if isinstance(model.tgt_embedding, Embedding) else None
    if config.share_embedding and source and target:
        _share(source, target, "share_embedding")
    head, table = model.targets.get("lm"), target or source
    if "mlm" in model.targets:
        head, table = model.targets["mlm"], source
    if config.tie_weights and isinstance(head, TokenTarget) and table:
        _share(table, head.vocabulary_layer, "tie_weights")


def _share(table: nn.Embedding, user: nn.Embedding | nn.Linear, setting: str) -> None:
    if (shape := full_shape(table.weight)) != (other := full_shape(user.weight)):
        raise InputError(f"{setting} cannot join tables of shape {[*shape]} and {[*other]}")
    user.weight = table.weight


@torch.no_grad()
def initialize(model: Model, deep_init: bool = False) -> None:
    """Draw an assembled model's weights from N(0, init_method_std²), biases too.

    Norms, adapters and `logit_scale` have a meaningful start of their own, and keep it.
    """
    config = model.config
    norms = (module for module in model.modules() if isinstance(module, _NORMS))
    untouched = {parameter for norm in norms for parameter in norm.parameters()}
    matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    for name, parameter in model.named_parameters():
        if parameter in untouched or is_adapter_key(name) or name.endswith("logit_scale"):
            continue
        ends_a_block = ".feed_forward.linear_2." in name or ".final_linear." in name
        is_deep_bias = deep_init and name.endswith(("linear_2.bias", "final_linear.bias"))
        with whole(parameter):
            if is_deep_bias or (config.zero_init_outputs and ends_a_block):
                parameter.zero_()
            elif deep_init and name.endswith(("linear_2.weight", "final_linear.weight")):
                parameter.normal_(0, config.init_method_std / math.sqrt(2 * config.require("layers_num")))
            elif config.init_method_xavier_uniform and parameter in matrices and ".embedding." not in name:
                nn.init.xavier_uniform_(parameter)
            else:
                parameter.normal_(0, config.init_method_std)


_initialize = initialize  # For `build_model`, whose keyword hides the name.


def _freeze_all_but_adapters(model: Model) -> None:
    config = model.config
    for name, parameter in model.named_parameters():
        parameter.requires_grad = is_adapter_key(name)
    if "gate" in config.lora_targets and not any("linear_gate.lora" in name for name, _ in model.named_parameters()):
        raise InputError("lora_targets has gate, but this model's feed-forward blocks are not gated")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"use_lora adapts transformer layers, which the {config.encoder} encoder does not have")
    for target in model.targets.values():
        if target.belongs_to_a_task:
            target.requires_grad_()
