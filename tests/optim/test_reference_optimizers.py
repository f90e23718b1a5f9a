"""Rates and updates as the original computes them."""

import json

import pytest
import torch

from tencentpretrain.config import OptimConfig
from tencentpretrain.optim import Schedule, build_optimizer, str2optimizer, str2scheduler
from tests.test_reference_models import CASES

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason=f"no cases in {CASES}")


def vectors(section):
    return json.loads((CASES / "optim.json").read_text())[section]


@pytest.mark.parametrize("name", sorted(str2scheduler.keys() - {"wsd"}))  # The original lacks it, and muon.
def test_schedule(name):
    case = vectors("schedulers")
    config = OptimConfig(scheduler=name, **{key: case[key] for key in ("learning_rate", "warmup", "lr_decay")})
    expected = case["lr_at_update"][name]
    assert list(map(Schedule(config, case["total_steps"]), range(len(expected)))) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", sorted(str2optimizer.keys() - {"muon"}))
def test_optimizer(name):
    case = vectors("optimizers")
    model = torch.nn.ParameterDict({key: torch.tensor(value) for key, value in case["initial"].items()})
    optimizer = build_optimizer(model, OptimConfig(optimizer=name, learning_rate=case["learning_rate"]))
    for gradients in case["gradients"]:
        for key, gradient in gradients.items():
            model[key].grad = torch.tensor(gradient)
        optimizer.step()
    for key, expected in case["after_4_updates"][name].items():
        torch.testing.assert_close(model[key].data, torch.tensor(expected), atol=1e-6, rtol=1e-5)
