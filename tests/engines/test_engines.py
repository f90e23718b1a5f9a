"""One process, DDP and every ZeRO stage give the same run. Real processes over gloo, and the real DeepSpeed."""

import json
import re

import pytest
import torch

from tencentpretrain.objectives import str2objective
from tests.engines.cases import MODELS, OTHER_MODELS, TUNE, assert_same_run, gradients, prepare_models, pretrain
from tests.rank_objectives import OBJECTIVES
from tests.support import COMPAT, Result, Workspace, needs_shared, table, takes_long

deepspeed = pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.xdist_group("engines"), takes_long]

STAGES = {f"zero{stage}": f"--deepspeed --deepspeed_config zero{stage}.json" for stage in range(4)}
ENGINES = {"ddp": "", **STAGES}
EXTRAS = {
    "offload2": "--deepspeed --deepspeed_config models/deepspeed_offload_config.json",
    "recompute3": f"{STAGES['zero3']} --deepspeed_checkpoint_activations",
    "round_robin2": "--deepspeed --deepspeed_config round_robin.json",
    "flag3": "--deepspeed --enable_zero3",
}
STOCK = ["deepspeed_config", "deepspeed_mp_config", "deepspeed_zero3_config"] * COMPAT.is_dir()


def mixture(batch_size, flags=""):
    return pretrain("lm", batch_size, f"--dataset_path lm.pt more.pt --dataset_weights 0.7 0.3 {flags}")


def prepare(space):
    space.dataset("lm", name="more.pt")
    prepare_models(space, MODELS | OTHER_MODELS)
    for stage in range(4):
        # No parameter is so small that stage 3 keeps it whole.
        zero = {"stage": stage, "reduce_bucket_size": 1e4, "stage3_param_persistence_threshold": 0}
        space.write(f"zero{stage}.json", json.dumps({"zero_optimization": zero}))
    space.write("round_robin.json", '{"zero_optimization": {"stage": 2, "round_robin_gradients": true}}')
    space.write("prescaled.json", '{"zero_optimization": {"stage": 2}, "prescale_gradients": true}')
    # The last batch of each has no example for rank 1.
    space.write("train.tsv", table(35))
    space.write("dev.tsv", table(11, seed=1))


def lines_for_two_ranks():
    lines = {}
    for engine, flags in ENGINES.items():
        for objective in MODELS:
            lines[f"{objective}_{engine}"] = pretrain(objective, 4, flags)
            lines[f"{objective}_{engine}_gradient"] = pretrain(objective, 4, f"{flags} --total_steps 1")
        lines[f"accumulated_{engine}"] = pretrain("bert", 2, f"{flags} --accumulation_steps 2 --total_steps 10")
        lines[f"clipped_{engine}"] = pretrain("bert", 4, f"{flags} --max_grad_norm 0.1 --total_steps 1")
        lines[f"half_{engine}"] = pretrain("bert", 4, f"{flags} --stop_at_step 2")
        lines[f"grown_{engine}"] = pretrain("bert", 4, f"{flags} --resume_from_checkpoint half.state")
        narrow = f"{flags} --precision bf16 --dropout 0.1"
        lines[f"bf16_{engine}"] = pretrain("gsg", 4, narrow)
        lines[f"bf16_half_{engine}"] = pretrain("gsg", 4, f"{narrow} --stop_at_step 2")
        lines[f"bf16_rest_{engine}"] = pretrain("gsg", 4, f"{narrow} --resume_from_checkpoint bf16_half_{engine}.state")
        lines[f"diverged_{engine}"] = pretrain("bert", 4, f"{flags} --learning_rate 1e12")
        lines[f"tuned_{engine}"] = f"{TUNE} --batch_size 4 {flags} --pretrained_model_path bert-5"
    lines |= {name: pretrain("bert", 4, flags) for name, flags in EXTRAS.items()}
    lines |= {f"{objective}_zero3": pretrain(objective, 4, STAGES["zero3"]) for objective in OTHER_MODELS}
    lines["lora_zero3"] = pretrain("lm", 4, f"{STAGES['zero3']} --use_lora --pretrained_model_path lm-5")
    for engine in ("ddp", "zero2"):
        lines[f"chunked_{engine}"] = pretrain("ict", 4, f"{ENGINES[engine]} --contrastive_chunk_size 3 --total_steps 1")
    for engine in ENGINES:
        lines[f"muon_{engine}"] = pretrain("lm", 4, f"{ENGINES[engine]} --optimizer muon")
        lines[f"corrected_{engine}"] = pretrain("lm", 4, f"{ENGINES[engine]} --adam_bias_correction --head_lr_mult 2")
    lines["budget_ddp"] = pretrain("lm", 4, "--batch_tokens 40")
    lines["mixed_grown"] = mixture(4, "--resume_from_checkpoint mixed_half.state")
    lines["prescaled"] = pretrain("bert", 4, "--deepspeed --deepspeed_config prescaled.json")
    still = "--precision bf16 --learning_rate 0 --pretrained_model_path bert-5"
    lines |= {f"still_{stage}": pretrain("bert", 4, f"{STAGES[stage]} {still}") for stage in ("zero0", "zero2")}
    for name in STOCK:
        lines[name] = pretrain("bert", 4, f"--deepspeed --deepspeed_config {COMPAT}/configs/{name}.json")
        lines[f"{name}_as_is"] = lines[name].replace("--precision fp32", "")
    return {name: f"{line} --output_model_path {name}" for name, line in lines.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("engines"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        for name, objective in OBJECTIVES.items():
            patch.setitem(str2objective, name, objective)
        prepare(space)
        alone = {objective: pretrain(objective, 8) for objective in MODELS | OTHER_MODELS}
        alone |= {f"{objective}_gradient": pretrain(objective, 8, "--total_steps 1") for objective in MODELS}
        alone["clipped"] = pretrain("bert", 8, "--max_grad_norm 0.1 --total_steps 1")
        alone["muon"] = pretrain("lm", 8, "--optimizer muon")
        alone["corrected"] = pretrain("lm", 8, "--adam_bias_correction --head_lr_mult 2")
        alone["budget"] = pretrain("lm", 4, "--batch_tokens 40 --accumulation_steps 2 --total_steps 10")
        alone["half"] = pretrain("bert", 8, "--stop_at_step 2")
        alone |= {"mixed": mixture(8), "mixed_half": mixture(8, "--stop_at_step 2")}
        alone["lora"] = pretrain("lm", 8, "--use_lora --pretrained_model_path lm-5")
        alone["tuned"] = f"{TUNE} --batch_size 8 --pretrained_model_path bert-5"
        for name, line in alone.items():
            space.run(f"{line} --output_model_path {name}")
    space.results = space.run_on_ranks(lines_for_two_ranks(), 2)
    return space


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("objective", MODELS)
def test_two_ranks_equal_one_process(runs, objective, engine):
    assert_same_run(runs, f"{objective}_{engine}", objective)
    expected = gradients(runs, f"{objective}_gradient")
    torch.testing.assert_close(gradients(runs, f"{objective}_{engine}_gradient"), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_accumulation_and_clipping(runs, engine):
    runs.assert_same_weights(f"accumulated_{engine}-10", "bert-5", atol=1e-5)
    torch.testing.assert_close(gradients(runs, f"clipped_{engine}"), gradients(runs, "clipped"), atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("name", EXTRAS)
def test_offloading_and_recomputing_change_nothing(runs, name):
    assert_same_run(runs, name, "bert")


@pytest.mark.parametrize("name", [*OTHER_MODELS, "lora"])
def test_other_architectures_at_stage_3(runs, name):
    assert_same_run(runs, f"{name}_zero3", name)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_moves_between_one_process_and_two_ranks(runs, engine, monkeypatch):
    assert_same_run(runs, f"grown_{engine}", "bert")
    monkeypatch.chdir(runs.folder)
    runs.run(f"pretrain --output_model_path half_{engine} --resume --batch_size 8")
    assert_same_run(runs, f"half_{engine}", "bert")


def test_a_mixture_resumes_on_another_number_of_ranks(runs):
    assert_same_run(runs, "mixed_grown", "mixed")


def test_resuming_with_accumulation_in_place_of_ranks_keeps_the_schedule(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    runs.run(
        "pretrain --output_model_path fewer --resume_from_checkpoint half.state --batch_size 4 --accumulation_steps 2"
    )
    runs.assert_same_weights("fewer-10", "bert-5", atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_bf16_learns_as_fp32_does_and_resumes_exactly(runs, engine):
    losses = [[row["loss"] for row in runs.metrics(name, "valid")] for name in (f"bf16_{engine}", "gsg")]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    assert losses[0][1] < losses[0][0] - 0.04
    runs.assert_same_weights(f"bf16_{engine}-5", f"bf16_rest_{engine}-5")


@pytest.mark.parametrize("engine", ENGINES)
def test_divergence_stops_every_rank(runs, engine):
    other = json.loads((runs.folder / "results1.json").read_text())[f"diverged_{engine}"]
    for result in (runs.results[f"diverged_{engine}"], Result(**other)):
        assert result.code == 1
        assert re.search(r"error: step \d: .* finite", result.log)


@pytest.mark.parametrize("engine", ENGINES)
def test_fine_tuning(runs, engine):
    assert_same_run(runs, f"tuned_{engine}", "tuned", suffix="")


@needs_shared
@pytest.mark.parametrize("name", STOCK)
def test_the_originals_deepspeed_files(runs, name):
    assert_same_run(runs, name, "bert")
    assert "--batch_size 4 wins over train_micro_batch_size_per_gpu 1" in runs.results[name].log
    assert "--precision fp32 wins over fp16.enabled" in runs.results[name].log
    as_is = runs.results[f"{name}_as_is"]
    if deepspeed.get_accelerator().is_fp16_supported():
        assert as_is.code == 0, as_is.log
        assert "cpu in fp16" in as_is.log
    else:
        assert as_is.code == 2, as_is.log
        assert "cannot serve fp16.enabled" in as_is.log.splitlines()[-1]


@pytest.mark.parametrize("stage", ["zero0", "zero2"])
def test_bf16_does_not_round_the_weights_that_it_starts_from(runs, stage):
    runs.assert_same_weights(f"still_{stage}-5", "bert-5")


def test_what_deepspeed_itself_refuses_is_one_line(runs):
    assert runs.results["prescaled"].log.splitlines()[-1].startswith("error: prescaled.json: ")


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_cached_gradients_on_two_ranks(runs, engine):
    torch.testing.assert_close(gradients(runs, f"chunked_{engine}"), gradients(runs, "ict_gradient"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_muon_is_right_or_refused_and_corrected_adamw_is_right(runs, engine):
    assert_same_run(runs, f"corrected_{engine}", "corrected")
    if engine in ("ddp", "zero0"):
        assert_same_run(runs, f"muon_{engine}", "muon")
    else:
        assert "flattens the weights" in runs.results[f"muon_{engine}"].log.splitlines()[-1]


def test_a_token_budget_on_two_ranks_equals_accumulation(runs):
    runs.assert_same_weights("budget_ddp-5", "budget-10", atol=1e-5)
