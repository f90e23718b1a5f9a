"""Loss scaling. Most CPUs only emulate fp16, which is enough for a tiny model."""

import json

import pytest

from tencentpretrain.engines.native import NativeEngine
from tests.support import takes_long, torchrun

TRAIN = "pretrain --config_path config.json --learning_rate 1e-3 --total_steps 30 --report_steps 30"
ANY_CPU = """
import deepspeed
type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
"""


@pytest.fixture(autouse=True)
def bert(space):
    space.dataset()
    space.config(dropout=0)


@takes_long
def test_deepspeed_stage_0_learns_as_fp32_does(space):
    pytest.importorskip("deepspeed")
    space.write("any_cpu.py", ANY_CPU)
    space.write("ds.json", json.dumps({"fp16": {"enabled": True, "initial_scale_power": 12}}))
    space.run(f"{TRAIN} --output_model_path wide")
    flags = "--deepspeed --deepspeed_config ds.json --plugins any_cpu.py --output_model_path out"
    process = space.start(f"-m tencentpretrain {TRAIN} {flags}", torchrun(1))
    output = process.communicate(timeout=200)[0]
    assert "cpu in fp16" in output
    assert space.metrics("out")[-1]["loss"] == pytest.approx(space.metrics("wide")[-1]["loss"], abs=0.01)


def test_skipped_steps_do_not_advance_the_bias_correction_even_across_a_resume(space, monkeypatch):
    backward, factors = NativeEngine._backward, iter([float("inf")] * 3 + [0.1])
    monkeypatch.setattr(NativeEngine, "_backward", lambda engine, loss: backward(engine, loss * next(factors)))
    train = f"{TRAIN} --precision fp16 --adam_bias_correction --scheduler constant --weight_decay 0 --resume"
    for step in (3, 4):
        space.run(f"{train} --output_model_path out --stop_at_step {step}")
    before, after = (space.weights(f"out-{step}")["target.mlm.linear_2.bias"] for step in (3, 4))
    # A corrected first step moves each weight by the rate. Counted as the fourth, it would be 0.58 of that.
    assert (after - before).abs().max() == pytest.approx(1e-3, rel=0.01)
