"""pretrain.py: its files, its log and its flags."""

import json
import math
import re

import pytest
import torch

from tencentpretrain.layers.attention import Attention
from tests.support import DATA, ROOT, needs_shared, plan_for, takes_long

TRAIN = "pretrain --config_path config.json --batch_size 4 --learning_rate 1e-3 --total_steps 10"
OUT = f"{TRAIN} --output_model_path out"


@pytest.fixture(autouse=True)
def bert(space):
    space.dataset("bert")
    space.config()


def test_the_log_line_is_the_originals(space):
    log = space.run(f"{OUT} --report_steps 5 --log_path logs/train.log").log
    line = r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} INFO\] \|        5/      10 steps\| [ \d]{5,}\.\d\d tokens/s"
    line += r"\| loss    \d\.\d\d\| loss_mlm: \d\.\d{3}\| loss_sp: \d\.\d{3}\| acc_mlm: \d\.\d{3}\| acc_sp: \d\.\d{3}$"
    assert re.search(line, log, re.MULTILINE)
    assert (space.folder / "logs/train.log").read_text() == log


def test_validation_checkpoints_and_metrics(space):
    saving = "--save_checkpoint_steps 3 --keep_checkpoints 2"
    space.run(f"{TRAIN} --output_model_path new/out --split 8,1,1 --eval_steps 4 {saving}")
    names = sorted(path.name for path in (space.folder / "new").iterdir())
    assert names == ["out-10", "out-9", "out-best", "out.metrics.jsonl", "out.state"]
    rows = space.metrics("new/out")
    expected = [("valid", 0), ("valid", 4), ("valid", 8), ("train", 10), ("valid", 10), ("test", 10)]
    assert [(row["split"], row["step"]) for row in rows] == expected
    assert rows[0]["perplexity"] == pytest.approx(math.exp(rows[0]["loss_mlm"]))
    assert rows[0]["tokens"] == rows[0]["seconds"] == 0 < rows[-1]["seconds"]
    assert 10 * 4 * 5 < rows[-1]["tokens"] < 10 * 4 * 32


def test_the_split_is_by_document(space):
    loaders = plan_for("--config_path config.json --split 8,1,1").loaders
    assert [loader.documents for loader in loaders.values()] == [range(48), range(48, 54), range(54, 60)]


def test_a_separate_validation_dataset_sees_the_same_masks_each_time(space):
    space.dataset("bert", name="valid.pt")
    space.run(f"{OUT} --valid_dataset_path valid.pt --eval_steps 5 --learning_rate 0")
    first, second, third = (row["loss"] for row in space.metrics("out", "valid"))
    assert first == second == third


def test_a_checkpoint_is_a_flat_state_dict_with_the_originals_names(space):
    space.run(f"{OUT} --layers_num 1")
    linear = ["self_attn.final_linear", "feed_forward.linear_1", "feed_forward.linear_2"]
    linear = [f"encoder.transformer.0.{name}" for name in linear + [f"self_attn.linear_layers.{n}" for n in range(3)]]
    linear += [f"target.{head}.linear_{number}" for head in ("mlm", "sp") for number in (1, 2)]
    norms = [
        "embedding.layer_norm",
        "target.mlm.layer_norm",
        *(f"encoder.transformer.0.layer_norm_{n}" for n in (1, 2)),
    ]
    expected = {f"embedding.{part}.embedding.weight" for part in ("word", "pos", "seg")}
    expected |= {f"{name}.{end}" for name in linear for end in ("weight", "bias")}
    expected |= {f"{name}.{end}" for name in norms for end in ("gamma", "beta")}
    weights = space.weights("out-10")
    assert weights.keys() == expected
    assert weights._metadata["tencentpretrain"]["config"]["layers_num"] == 1


def test_a_moved_checkpoint_needs_no_config(space):
    space.run(OUT)
    (space.folder / "out-10").rename("moved.bin")
    space.run("pretrain --pretrained_model_path moved.bin --output_model_path more --total_steps 1 --learning_rate 0")
    space.assert_same_weights("moved.bin", "more-1")


@pytest.mark.parametrize("flags", ["--precision bf16", "--fp16", "--optimizer adafactor", "--max_grad_norm 0.1"])
def test_other_ways_to_train_learn_and_resume_exactly(space, flags):
    train = f"{TRAIN} --total_steps 30 --split 9,1 {flags}"
    space.run(f"{train} --output_model_path whole")
    first, last = space.metrics("whole", "valid")
    assert last["loss"] < first["loss"] - 0.05
    space.run(f"{train} --output_model_path parts --stop_at_step 11")
    space.run("pretrain --output_model_path parts --resume")
    space.assert_same_weights("whole-30", "parts-30")


def test_recomputing_runs_each_layer_twice_and_changes_nothing(space, monkeypatch):
    calls, forward = [], Attention.forward

    def counted(*arguments, **options):
        calls.append(1)
        return forward(*arguments, **options)

    monkeypatch.setattr(Attention, "forward", counted)
    space.run(OUT)
    assert len(calls) == 10 * 2  # Steps times layers.
    calls.clear()
    space.run(f"{TRAIN} --output_model_path other --checkpoint_activations")
    assert len(calls) == 2 * 10 * 2
    space.assert_same_weights("out-10", "other-10", atol=1e-6)


@takes_long
def test_compiling_changes_nothing(space):
    space.run(OUT)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert "Compiled in" in space.run(f"{TRAIN} --output_model_path other --compile").log
    space.assert_same_weights("out-10", "other-10", atol=1e-6)


def test_gradients_are_clipped_to_the_norm(space):
    space.run(f"{OUT} --total_steps 1 --max_grad_norm 0.01")
    moments = space.optimizer_state("out").values()
    assert torch.cat([state["exp_avg"].flatten() / 0.1 for state in moments]).norm() == pytest.approx(0.01, rel=1e-3)


def test_deep_init_shrinks_the_output_projections(space):
    space.run(f"{OUT} --total_steps 1 --deep_init --layers_num 8")
    weights = space.weights("out-1")
    assert weights["encoder.transformer.0.feed_forward.linear_2.weight"].std() == pytest.approx(0.005, rel=0.1)
    assert weights["encoder.transformer.0.feed_forward.linear_1.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert not weights["encoder.transformer.0.self_attn.final_linear.bias"].any()


def test_f23_the_schedule_spans_the_real_updates(space):
    space.run(f"{OUT} --total_steps 20 --accumulation_steps 4 --report_steps 4 --warmup 0.2")
    assert [row["lr"] for row in space.metrics("out")] == pytest.approx([0, 1e-3, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize("scheduler", ["tri_stage", "inverse_sqrt"])
def test_f22_schedules_work_without_warm_up(space, scheduler):
    space.run(f"{OUT} --scheduler {scheduler} --warmup 0 --report_steps 1")
    rates = [row["lr"] for row in space.metrics("out")]
    assert max(rates) == 1e-3 > rates[-1] > 0


def test_f1_spellings_and_precedence(space):
    space.config(dropout=0.3, warmup=0.5, use_lora=True)
    printed = space.run(f"{OUT} --dry_run --dropout=0.1 --no_tie_weights --max-seq-length 40 --sched cosine").out
    summary, _, settings = printed.partition("\n\n")
    assert summary.startswith("model: transformer of 2 layers x 32, from config.json\nparameters: ")
    assert len(summary.splitlines()) < 10 and "length: 10 steps" in summary and "no validation" in summary
    resolved = json.loads(settings)
    expected = {"dropout": 0.1, "tie_weights": False, "max_seq_length": 40, "scheduler": "cosine", "warmup": 0.5}
    assert resolved.items() >= expected.items()
    assert "(2,048 trained)" in printed


def test_a_dry_run_of_70_billion_parameters_allocates_and_writes_nothing(space):
    space.dataset("lm")
    before = sorted(space.folder.iterdir())
    printed = space.run("pretrain --config_path llama2/70b --output_model_path new/out --dry_run").out
    assert re.search(r"parameters: 68,45\d,\d{3},\d{3}", printed)
    assert "tokens per update" in printed
    assert re.search(r"memory estimate: \d{4}\.\d\d GiB per process", printed)
    assert sorted(space.folder.iterdir()) == before


@pytest.mark.parametrize("flag", ["--instances_buffer_size 5", "--lr_decay 0.2", "--lora_r 2", "--patch_size 8"])
def test_a_flag_without_effect_gets_one_log_line(space, flag):
    lines = [line for line in space.run(f"{OUT} --dry_run {flag}").log.splitlines() if flag.split()[0] in line]
    assert len(lines) == 1
    assert "needless" in lines[0]


@pytest.mark.parametrize(
    ("changes", "flags", "causes"),
    [
        ({"tie_weight": True}, "", ["config.json:1", "tie_weights"]),
        ({"model_type": "bert"}, "", ["Hugging Face"]),
        ({"plugins": ["evil"]}, "", ["--plugins"]),
        ({"hidden_size": "big"}, "", ["config.json:1", "hidden_size", "big"]),
        ({}, "--max_seq_length 16", ["32", "16"]),
        ({}, "--heads_num 5", ["5", "32"]),
        ({}, "--encoder lstn", ["lstn", "lstm"]),
        ({}, "--seq_length 64", ["32", "64"]),
        ({}, "--do_lower_case false", ["dataset.pt", "do_lower_case"]),
        ({}, "--learning_rat3 1", ["--learning_rate"]),
        ({}, "--dry_run --scheduler cosin", ["cosin", "cosine"]),
        ({}, "--dry_run --output_model_path vocab.txt/x", ["vocab.txt is not a folder"]),
        ({}, "--tensor_model_parallel_size 2", ["--world_size 1", "--tensor_model_parallel_size 2"]),
        ({}, "--distribute_checkpointed_activations", ["--checkpoint_activations"]),
        ({}, "--world_size 2 --gpu_ranks 0 2", ["0 2", "--world_size 2"]),
        ({}, "--batch_size 0", ["batch_size"]),
        ({}, "--split 0,1", ["split"]),
        ({}, "--config_path bert/minni", ["bert/mini"]),
        ({}, "--dataset_path corpus.txt", ["corpus.txt", "preprocess.py"]),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(space, changes, flags, causes):
    space.config(**changes)
    message = space.error(f"{OUT} {flags}")
    assert all(cause in message for cause in causes), message
    assert not list(space.folder.glob("out*"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--batch_size 8", "global batch"),
        ("--layers_num 3", "layers_num"),
        ("--dataset_path other.pt", "dataset"),
        ("--seed 1", "seed"),
    ],
)
def test_resuming_as_another_run_is_refused(space, flags, cause):
    space.dataset("bert", "--short_seq_prob 0.5", "other.pt")
    space.run(f"{OUT} --stop_at_step 4")
    assert cause in space.error(f"{OUT} --resume {flags}")


def test_an_unfinished_run_is_not_lost_by_accident(space):
    space.run(f"{OUT} --resume --stop_at_step 4")
    assert "--overwrite" in space.error(OUT)
    space.run(f"{TRAIN} --output_model_path branch --resume_from_checkpoint out.state")
    space.run(f"{OUT} --overwrite")
    space.assert_same_weights("out-10", "branch-10")
    assert "Nothing to do" in space.run(f"{OUT} --resume").log


def test_resuming_removes_a_killed_save_that_it_will_not_repeat(space):
    space.run(f"{OUT} --stop_at_step 4")
    own, foreign = (space.write(f".{name}.0123abcd.partial", "half") for name in ("out-5", "out-2-5"))
    space.run(f"{OUT} --resume")
    assert (own.exists(), foreign.exists()) == (False, True)


def test_running_out_of_memory_is_one_line(space):
    # Only the head is too large, which the check before building does not count.
    thin = "--factorized_embedding_parameterization --emb_size 1 --attention_head_size 1 --feedforward_size 1"
    assert "out of memory" in space.error(f"{OUT} {thin} --hidden_size 1000000", code=1)


def test_scripts_run_from_any_directory_and_fail_without_a_traceback(space):
    process = space.start(
        "--output_model_path out --dataset_path absent.pt", [ROOT / "pretrain.py"], env={"PYTHONPATH": ""}
    )
    assert process.communicate()[0] == "error: absent.pt: no such file\n"
    assert process.returncode == 2


@needs_shared
def test_real_chinese_text(space):
    corpus, vocabulary = DATA / "zh_corpus/CLUECorpusSmall_bert_sampled.txt", DATA / "vocab/google_zh_vocab.txt"
    space.run(f"preprocess --corpus_path {corpus} --vocab_path {vocabulary} --seq_length 64")
    assert (space.folder / "dataset.pt").stat().st_size < corpus.stat().st_size
    flags = "--total_steps 60 --batch_size 8 --learning_rate 1e-3 --split 99,1 --hold_out last"
    space.run(f"pretrain --config_path bert/tiny --output_model_path out {flags}")
    first, last = space.metrics("out", "valid")
    assert first["loss"] == pytest.approx(math.log(21128) + math.log(2), abs=0.15)
    assert last["loss"] < 8


def test_an_idle_gpu_gets_a_warning_that_names_the_flag(space, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert re.search(r"WARNING.*there is a GPU; --gpu_ranks 0 uses it", space.run(f"{OUT} --dry_run").log)
