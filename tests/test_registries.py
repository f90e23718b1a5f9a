"""The registries, and the other places at which a plugin changes a model."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Example, Text, collate
from tencentpretrain.errors import InputError
from tencentpretrain.layers.feed_forward import str2feed_forward
from tencentpretrain.model_builder import build_model, initialize

# Each package is imported in a fork of its own, so that torch is imported only once.
KEYS_BEFORE_AND_AFTER = """
import importlib, json, multiprocessing, pkgutil, sys
import tencentpretrain, torch

def keys(package, registry, _):
    return list(getattr(importlib.import_module(f"tencentpretrain.{package}"), registry))

registries = json.loads(sys.argv[1])
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    before = pool.starmap(keys, registries, chunksize=1)
for module in pkgutil.walk_packages(tencentpretrain.__path__, "tencentpretrain."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(json.dumps([before, [keys(*one) for one in registries]]))
"""
REGISTRIES = [
    ("embeddings", "str2embedding", "speech"),
    ("encoders", "str2encoder", "gatedcnn"),
    ("decoders", "str2decoder", "transformer"),
    ("targets", "str2target", "vq"),
    ("layers.feed_forward", "str2feed_forward", "gated"),
    ("engines", "str2engine", "deepspeed"),
    ("optim", "str2optimizer", "muon"),
    ("optim", "str2scheduler", "wsd"),
    ("objectives", "str2objective", "s2t"),
    ("tokenizers", "str2tokenizer", "bert"),
    ("tasks", "str2task", "classifier"),
]


def test_a_registry_is_complete_once_its_package_is_imported():
    command = [sys.executable, "-c", KEYS_BEFORE_AND_AFTER, json.dumps(REGISTRIES)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for (_, registry, key), before, after in zip(REGISTRIES, *json.loads(result.stdout.splitlines()[-1]), strict=True):
        assert key in before, registry
        assert before == after, registry


def small_model(initialize=True, **settings):
    sizes = {"vocab_size": 20, "emb_size": 8, "hidden_size": 8, "feedforward_size": 16, "heads_num": 2, "layers_num": 2}
    config = ModelConfig(**sizes, hidden_act="gelu", embedding=("word", "pos"), target=("mlm",), **settings)
    return build_model(config, initialize).eval()


def states_of(model):
    return model.states(collate([Example({"src": Text(np.arange(5))}, {})]), "src")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_replaced_layer_is_used(is_shared):
    model, donor = small_model(parameter_sharing=is_shared), small_model(parameter_sharing=is_shared)
    model.embedding = donor.embedding
    assert not torch.equal(states_of(model), states_of(donor))
    if is_shared:
        model.encoder.transformer = donor.encoder.transformer
    else:
        for number, layer in enumerate(donor.encoder.layers):
            model.encoder.transformer[number] = layer
    assert len(model.encoder.layers) == 2
    assert torch.equal(states_of(model), states_of(donor))


def test_a_plugged_in_feed_forward_block_is_trained(monkeypatch):
    with pytest.raises(InputError, match="feed_forward 'single' is not available; choose from dense, gated"):
        small_model(feed_forward="single")
    monkeypatch.setitem(str2feed_forward, "single", lambda config: nn.Linear(config.hidden_size, config.hidden_size))
    model = small_model(feed_forward="single")
    states_of(model)[:, 0].sum().backward()
    assert [bool(layer.feed_forward.weight.grad.any()) for layer in model.encoder.layers] == [True, True]


@pytest.mark.parametrize("settings", [{}, {"use_lora": True}, {"tie_weights": True}])
def test_initializing_after_assembly_gives_the_same_weights(settings):
    torch.manual_seed(0)
    at_once = small_model(**settings)
    torch.manual_seed(0)
    in_steps = small_model(initialize=False, **settings)
    initialize(in_steps)
    torch.testing.assert_close(in_steps.state_dict(), at_once.state_dict(), rtol=0, atol=0)
