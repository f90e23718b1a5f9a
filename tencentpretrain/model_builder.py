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
from tencentpretrain.layers.norms import LayerNorm, RMSNorm, StandardNorm
from tencentpretrain.model import Model
from tencentpretrain.runtime.distributed import full_shape, whole
from tencentpretrain.targets import str2target
from tencentpretrain.targets.language_model import TokenTarget


def build_model(config: ModelConfig, initialize: bool = True, deep_init: bool = False) -> Model:
    """Without `initialize`, weights keep torch's defaults: what a new head gets beside a loaded checkpoint."""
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
    source, target = (
        embedding.word_table if isinstance(embedding, Embedding) else None
        for embedding in (model.embedding, model.tgt_embedding)
    )
    if config.share_embedding and source and target:
        _share(source, target, "share_embedding")
    head, table = (
        (model.targets["mlm"], source) if "mlm" in model.targets else (model.targets.get("lm"), target or source)
    )
    if config.tie_weights and isinstance(head, TokenTarget) and table:
        _share(table, head.vocabulary_layer, "tie_weights")


def _share(table: nn.Embedding, user: nn.Embedding | nn.Linear, setting: str) -> None:
    if (shape := full_shape(table.weight)) != (other := full_shape(user.weight)):
        raise InputError(f"{setting} cannot join tables of shape {[*shape]} and {[*other]}")
    user.weight = table.weight


@torch.no_grad()
def _initialize(model: Model, deep_init: bool) -> None:
    """Everything is N(0, init_method_std²), biases too, except what has a meaningful start of its own."""
    norms = (
        module for module in model.modules() if isinstance(module, LayerNorm | StandardNorm | RMSNorm | nn.LayerNorm)
    )
    untouched = {parameter for norm in norms for parameter in norm.parameters()}
    deviation, linear = model.config.init_method_std, (one for one in model.modules() if isinstance(one, nn.Linear))
    uniform = {layer.weight for layer in linear if model.config.init_method_xavier_uniform}
    for name, parameter in model.named_parameters():
        if parameter in untouched or is_adapter_key(name) or name.endswith("logit_scale"):
            continue
        with whole(parameter):
            if (model.config.zero_init_outputs and (".feed_forward.linear_2." in name or ".final_linear." in name)) or (
                deep_init and name.endswith(("linear_2.bias", "final_linear.bias"))
            ):
                parameter.zero_()
            elif deep_init and name.endswith(("linear_2.weight", "final_linear.weight")):
                parameter.normal_(0, deviation / math.sqrt(2 * model.config.require("layers_num")))
            elif parameter in uniform and ".embedding." not in name:
                nn.init.xavier_uniform_(parameter)
            else:
                parameter.normal_(0, deviation)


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
