"""Every task gives the same model and scores in one process, under DDP, ZeRO 3 and FSDP."""

import json
import math

import pytest

from tests.support import Workspace, takes_long, untimed
from tests.task_cases import CASES, prepare

pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.xdist_group("task engines"), takes_long]

ENGINES = {"ddp": "", "zero3": "--deepspeed --deepspeed_config ../zero3.json", "fsdp": "--fsdp"}
VARIANTS = {name: (name, "") for name in CASES} | {"crf": ("ner", "--crf_target")}
VARIANTS |= {"adversary": ("classifier", "--use_adv --adv_type pgd"), "lora": ("classifier", "--use_lora")}
RUNS = [(variant, engine) for variant in VARIANTS for engine in ENGINES if variant != "adversary" or engine == "ddp"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, lines = Workspace(tmp_path_factory.mktemp("tasks")), {}
    root.write("zero3.json", json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}))
    for variant, (name, flags) in VARIANTS.items():
        space = Workspace(root.write(f"{variant}/data", "").parent)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(space.folder)
            tune = f"{prepare(space, name)} --dropout 0 --learning_rate 1e-4 --warmup 0 --precision fp32"
            # An untrained first state hardly depends on its text, so Spearman's score would rank rounding errors.
            if name in ("simcse", "regression"):
                tune += " --pooling mean"
            space.run(f"{tune} --epochs_num 0 --output_model_path start")
            # The last batch of most has no example for rank 1.
            tune += f" --pretrained_model_path start --epochs_num 1 {flags}"
            space.run(f"{tune} --batch_size 22 --output_model_path alone")
        for engine in (engine for own, engine in RUNS if own == variant):
            lines[f"{variant}/{engine}"] = f"{tune} {ENGINES[engine]} --batch_size 11 --output_model_path {engine}"
    return root.folder, root.run_on_ranks(lines, 2)


@pytest.mark.parametrize(("variant", "engine"), RUNS)
def test_two_ranks_equal_one_process(runs, variant, engine):
    space, result = Workspace(runs[0] / variant), runs[1][f"{variant}/{engine}"]
    assert result.code == 0, result.log
    space.assert_same_weights(engine, "alone", atol=5e-5)
    for row, expected in zip(untimed(space.metrics(engine)), untimed(space.metrics("alone")), strict=True):
        assert row.pop("split") == expected.pop("split")
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_the_simcse_case_has_vectors_that_differ(runs):
    """Equal vectors give every batch of n pairs the loss ln n."""
    (dev,) = Workspace(runs[0] / "simcse").metrics("alone", "dev")
    assert abs(dev["loss"] - math.log(16)) > 0.01
