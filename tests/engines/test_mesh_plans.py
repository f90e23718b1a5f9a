"""What is settled about a split model before any rank starts: refusals, memory, and its initial weights."""

import re

import pytest
import torch
from torch import nn

from tencentpretrain.config import read_model_config
from tencentpretrain.engines.mesh.deferred import DeferredWeights
from tencentpretrain.model_builder import build_model
from tests.support import table

DRY = "pretrain --config_path config.json --output_model_path out --dry_run --precision fp32"
TENSOR, PIPELINE = "--world_size 2 --tensor_model_parallel_size 2", "--world_size 2 --pipeline_model_parallel_size 2"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--world_size 6 --fsdp_shard_size 2 --tensor_model_parallel_size 2", "6 must be a multiple of --fsdp_shard"),
        ("--virtual_pipeline_model_parallel_size 2", "needs --pipeline_model_parallel_size"),
        ("--fsdp --deepspeed", "--deepspeed does not work with --fsdp"),
        ("--fsdp --precision fp16", "--fsdp does not work in fp16"),
        ("--world_size 3 --tensor_model_parallel_size 3", "must divide heads_num 4"),
        (f"{TENSOR} --local_kv_heads_num 1", "must divide local_kv_heads_num 1"),
        (f"{TENSOR} --use_lora", "--use_lora"),
        (f"{TENSOR} --encoder bilstm", "transformer layers"),
        (f"{PIPELINE} --parameter_sharing", "parameter_sharing"),
        (f"{PIPELINE} --virtual_pipeline_model_parallel_size 2", "4 stages, which is more than layers_num 2"),
    ],
)
def test_what_cannot_work_is_refused_by_name(space, flags, cause):
    space.dataset()
    space.config()
    assert cause in space.error(f"{DRY} {flags}")


def test_fine_tuning_takes_no_adversary_with_fsdp(space):
    space.vocabulary()
    space.config()
    space.write("train.tsv", table(8))
    tune = "finetune classifier --config_path config.json --vocab_path vocab.txt --train_path train.tsv"
    assert "--use_adv" in space.error(f"{tune} --output_model_path out --fsdp --use_adv")


def estimate(space, flags):
    printed = space.run(f"{DRY} --config_path llama2/7b --batch_size 1 {flags}").out
    parts = re.search(r"memory estimate: .*\((.*)\)", printed)[1]
    return {name: float(size) for name, size in map(str.split, parts.split(", "))}, printed


@pytest.mark.parametrize(
    ("flags", "share", "examples"),
    [
        ("--fsdp", 8, 8),
        ("--fsdp_shard_size 2", 2, 8),
        ("--tensor_model_parallel_size 8", 8, 1),
        ("--pipeline_model_parallel_size 4", 4, 2),
        ("--fsdp --tensor_model_parallel_size 2", 8, 4),
    ],
)
def test_the_dry_run_shares_out_the_memory_and_the_batches(space, flags, share, examples):
    space.dataset("lm")
    whole, (split, printed) = estimate(space, "")[0], estimate(space, f"--world_size 8 {flags}")
    assert split["optimizer"] == pytest.approx(whole["optimizer"] / share, rel=0.01)
    assert f"in {examples} examples" in printed


@pytest.mark.parametrize(("memory", "layout"), [(200, "--world_size 1,"), (24, "--fsdp"), (0.01, "none;")])
def test_the_suggested_layout_fits(space, memory, layout):
    space.dataset("lm")
    suggested = re.search(r"layout that fits .*: (.*)", estimate(space, f"--device_memory {memory}")[1])[1]
    assert layout in suggested
    if suggested.startswith("--"):
        assert sum(estimate(space, suggested.partition(",")[0])[0].values()) < memory


@pytest.mark.parametrize("initialize", [True, False])
@pytest.mark.parametrize("family", ["bert", "t5", "clip", "ict", "cnn", "rnn", "s2t", "beit"])
def test_deferred_weights_are_those_of_an_ordinary_build_in_any_order(family, initialize):
    config = read_model_config(f"{family}/tiny", vocab_size=50)
    torch.manual_seed(3)
    expected = dict(build_model(config, initialize).named_parameters())
    torch.manual_seed(3)
    with DeferredWeights() as deferred:
        model = build_model(config, initialize)
    real = sum(one.numel() for one in model.parameters() if not one.is_meta)
    assert real < 0.1 * sum(one.numel() for one in model.parameters())
    for name, parameter in reversed(list(model.named_parameters())):
        assert torch.equal(deferred.value(parameter), expected[name]), name


def test_a_write_to_part_of_a_deferred_weight():
    torch.manual_seed(3)
    expected = nn.Embedding(9, 4, padding_idx=2).weight
    torch.manual_seed(3)
    with DeferredWeights() as deferred:
        weight = nn.Embedding(9, 4, padding_idx=2).weight
    assert torch.equal(deferred.value(weight), expected)
