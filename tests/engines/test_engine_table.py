"""Adding an engine, and the releases of the libraries behind them."""

import pytest

from tencentpretrain.engines import str2engine
from tencentpretrain.engines.native import NativeEngine
from tencentpretrain.errors import InputError
from tencentpretrain.runtime.versions import check_release


def test_an_engine_is_one_class_and_one_row(space, monkeypatch):
    accumulated = []

    class Counting(NativeEngine):
        @classmethod
        def refusal(cls, plan):
            return "counting takes adamw" if plan.optim.optimizer != "adamw" else None

        @classmethod
        def bytes_per_parameter(cls, plan, ranks):
            return {"tally": 0}

        def accumulate(self, passes, ends_update):
            accumulated.append(len(passes.batches))
            return super().accumulate(passes, ends_update)

    monkeypatch.setitem(str2engine, "counting", Counting)
    space.dataset()
    space.config()
    train = "pretrain --config_path config.json --output_model_path out --total_steps 5 --accumulation_steps 2"
    assert "(tally 0.00, activations" in space.run(f"{train} --dry_run").out
    assert space.error(f"{train} --optimizer muon") == "error: counting takes adamw"
    space.run(train)
    assert accumulated == [2, 2, 1]


@pytest.mark.parametrize("installed", ["2.11.0a0+git1", "2.12.1", "2.13.9+cpu"])
def test_a_tested_release_passes_quietly(installed, caplog):
    check_release("--compile", "torch", installed, oldest="2.11", newest="2.13")
    assert not caplog.records


def test_an_older_release_is_refused_and_a_newer_one_warned_of(caplog):
    with pytest.raises(InputError, match=r"needs torch 2\.11 or later, not 2\.9\.1"):
        check_release("--compile", "torch", "2.9.1", oldest="2.11", newest="2.13")
    check_release("--compile", "torch", "2.14.0", oldest="2.11", newest="2.13")
    assert "tested up to 2.13; this is 2.14.0" in caplog.text
