"""A GPU against the CPU. Run with `make test-gpu`; the rest of the suite hides the GPUs."""

import json

import pytest
import torch

from tencentpretrain.batch import Batch
from tencentpretrain.config import read_model_config
from tencentpretrain.layers.attention import Attention
from tencentpretrain.model_builder import build_model
from tencentpretrain.trainer import str2trainer
from tests.layers.test_fast_paths import random_stream
from tests.support import plan_for, table, torchrun, untimed
from tests.task_cases import CASES, prepare

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and TEST_GPU=1")

TRAIN = "pretrain --config_path config.json --batch_size 8 --learning_rate 1e-3 --warmup 0 --split 80,20"


def losses(space, output):
    return [row["loss"] for row in space.metrics(output)]


@pytest.mark.parametrize("processor", str2trainer)
def test_fp32_equals_the_cpu_and_bf16_is_near(space, processor):
    space.dataset(processor)
    space.config_for(processor, dropout=0)
    train = f"{TRAIN} --total_steps 6 --report_steps 2"
    space.run(f"{train} --output_model_path cpu")
    assert "cuda:0 in fp32" in space.run(f"{train} --output_model_path gpu --gpu_ranks 0 --precision fp32").log
    assert "cuda:0 in bf16" in space.run(f"{train} --output_model_path narrow --gpu_ranks 0").log
    assert losses(space, "gpu") == pytest.approx(losses(space, "cpu"), rel=1e-3)
    assert losses(space, "narrow") == pytest.approx(losses(space, "cpu"), rel=3e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", ["bert/", "llama2/", "t5/", "bloom/", "rnn/", "cnn/", "fast/bert_"])
def test_it_learns_and_resumes_exactly(space, family, precision):
    space.dataset(json.loads(space.config(f"{family}tiny").read_text())["data_processor"])
    train = f"{TRAIN} --total_steps 40 --report_steps 7 --gpu_ranks 0 --precision {precision}"
    space.run(f"{train} --output_model_path whole")
    first, *_, last = space.metrics("whole", "valid")
    assert last["loss"] < 0.97 * first["loss"]
    space.run(f"{train} --output_model_path parts --stop_at_step 24")
    space.run(f"{train} --output_model_path parts --resume")
    space.assert_same_weights("whole-40", "parts-40")
    assert untimed(space.metrics("whole")) == untimed(space.metrics("parts"))


def test_divergence_names_the_step(space):
    space.dataset()
    space.config()
    error = space.error(f"{TRAIN} --output_model_path out --gpu_ranks 0 --learning_rate 1e12 --total_steps 30", code=1)
    assert "finite" in error
    assert not list(space.folder.glob("out-30"))


@pytest.mark.parametrize(
    ("stage", "precision"),
    [
        (None, "fp32"),
        (0, "fp16"),
        (2, "fp32"),
        (2, "fp16"),
        (3, "bf16"),
        ("fsdp", "fp32"),
        ("fsdp", "bf16"),
    ],
    ids=str,
)
def test_under_a_launcher_with_nccl(space, stage, precision):
    space.dataset()
    space.config(dropout=0)
    space.run(f"{TRAIN} --output_model_path start --total_steps 1")
    train = f"{TRAIN} --total_steps 40 --report_steps 40 --pretrained_model_path start-1"
    space.run(f"{train} --output_model_path cpu")
    if stage == "fsdp":
        train += " --fsdp"
    elif stage is not None:
        pytest.importorskip("deepspeed")
        space.write("zero.json", json.dumps({"zero_optimization": {"stage": stage}}))
        train += " --deepspeed --deepspeed_config zero.json"
    process = space.start(f"-m tencentpretrain {train} --output_model_path gpu --precision {precision}", torchrun(1))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output[-3000:]
    assert losses(space, "gpu") == pytest.approx(losses(space, "cpu"), rel=1e-3 if precision == "fp32" else 5e-2)


def test_fine_tuning_and_prediction(space):
    space.vocabulary()
    space.config()
    space.write("train.tsv", table(400))
    space.write("dev.tsv", table(10, seed=1))
    files = "--config_path config.json --vocab_path vocab.txt --train_path train.tsv --dev_path dev.tsv"
    assert "cuda:0" in space.run(f"finetune classifier {files} --learning_rate 1e-3 --output_model_path out").log
    space.run("infer classifier --load_model_path out --test_path dev.tsv --prediction_path labels.tsv")
    assert (space.folder / "labels.tsv").read_text().split() == ["label", *"01" * 5]


@pytest.mark.parametrize(("family", "command"), [("llama2", "generate_lm"), ("t5", "generate_seq2seq")])
@pytest.mark.parametrize("search", ["--greedy", "--beam_width 3", "--top_k 3"])
def test_generation_equals_the_cpu(space, family, command, search, monkeypatch):
    space.dataset(json.loads(space.config(f"{family}/tiny").read_text())["data_processor"])
    space.run(f"{TRAIN} --output_model_path out --total_steps 60 --gpu_ranks 0")
    space.write("prompts.txt", "red green\ncat dog fox owl\n")
    line = f"{command} --load_model_path out-60 --test_path prompts.txt --max_new_tokens 8 {search} --precision fp32"
    space.run(f"{line} --prediction_path gpu.txt")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    space.run(f"{line} --prediction_path cpu.txt")
    assert (space.folder / "gpu.txt").read_text() == (space.folder / "cpu.txt").read_text()


@pytest.mark.parametrize("name", ["bert/tiny", "llama2/tiny", "bart/tiny", "fast/gpt_tiny"])
def test_flash_attention_equals_the_rectangles(name, monkeypatch):
    torch.manual_seed(0)
    model = build_model(read_model_config(name, vocab_size=30, dropout=0), initialize=False).cuda()
    names = ["src", "tgt"] if model.decoder else ["src"]
    batch = Batch(dict(zip(names, map(random_stream, ([9, 1, 200, 3], [2, 150, 1, 5])), strict=False)), {}).to(
        torch.device("cuda")
    )
    results, calls, attend = [], [], Attention._attend_flat
    monkeypatch.setattr(Attention, "_attend_flat", lambda *arguments: calls.append(1) or attend(*arguments))
    for is_narrow in (False, True):
        with torch.autocast("cuda", torch.float16, enabled=is_narrow):
            states = model.states(batch, names[-1]).float()
        assert bool(calls) == is_narrow
        results.append([states, *torch.autograd.grad(states.sin().sum(), model.embedding.word_table.weight)])
    for plain, fast in zip(*results, strict=True):
        assert (fast - plain).norm() / plain.norm() < 1e-2


@pytest.mark.parametrize(
    ("family", "flags"), [("bert/tiny", ""), ("fast/gpt_tiny", "--max_grad_norm 1"), ("t5/tiny", "")]
)
def test_a_step_never_waits_for_the_device(space, family, flags):
    space.dataset(json.loads(space.config(family).read_text())["data_processor"])
    plan = plan_for(f"--config_path config.json --no_deterministic {flags}", "cuda:0")
    engine, batch = plan.job().engine, plan.loaders["train"].batch(plan.order.draws(0), 0)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            outcome = engine.update([batch], [0], lambda one, model: model(one), 1e-3, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.terms()


@pytest.mark.parametrize("rows", ["", "--full_sentences"])
@pytest.mark.parametrize(
    "flags",
    [
        "--compile",
        "--fast_paths bf16_residuals",
        "--fast_paths fp32_accumulation",
        "--fast_paths cudnn_attention --no_deterministic",
        "--fast_paths bf16_residuals fp32_accumulation cudnn_attention --no_deterministic --compile",
    ],
)
@pytest.mark.parametrize("family", ["fast/bert_tiny", "fast/gpt_tiny", "t5/tiny"])
def test_a_fast_path_changes_only_the_rounding(space, family, flags, rows):
    space.dataset(json.loads(space.config(family, dropout=0).read_text())["data_processor"], rows)
    for name, own in (("plain", ""), ("fast", flags)):
        space.run(f"{TRAIN} --total_steps 12 --report_steps 4 --gpu_ranks 0 --output_model_path {name} {own}")
    assert losses(space, "fast") == pytest.approx(losses(space, "plain"), rel=1e-2)


@pytest.mark.parametrize("family", ["bert/tiny", "t5/tiny"])
def test_a_compiled_layer_recomputes_with_the_same_dropout(space, family):
    space.dataset(json.loads(space.config(family).read_text())["data_processor"])
    for name, flag in (("kept", ""), ("again", "--checkpoint_activations")):
        space.run(
            f"{TRAIN} --total_steps 12 --report_steps 4 --gpu_ranks 0 --compile --output_model_path {name} {flag}"
        )
    assert losses(space, "again") == pytest.approx(losses(space, "kept"), rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_every_task_equals_the_cpu(space, name, monkeypatch):
    tune = f"{prepare(space, name)} --epochs_num 1 --dropout 0 --learning_rate 1e-4{' --crf_target' * (name == 'ner')}"
    assert "cuda:0 in bf16" in space.run(f"{tune} --output_model_path gpu").log
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    space.run(f"{tune} --output_model_path cpu")
    assert losses(space, "gpu") == pytest.approx(losses(space, "cpu"), rel=3e-2)
