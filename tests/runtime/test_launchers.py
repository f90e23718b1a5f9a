"""Every way to start several ranks, and what happens when one of them is signalled or lost."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, free_port, long_except, table, takes_long, torchrun, wait_until

TRAIN = "--config_path config.json --learning_rate 3e-4 --total_steps 6 --output_model_path out --precision fp32"
ENDLESS = f"{TRAIN} --batch_size 4 --total_steps 100000 --report_steps 1"
SCRIPT = ROOT / "pretrain.py"


def deepspeed_launcher():
    pytest.importorskip("deepspeed")
    options = f"--num_accelerators 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    return ["-m", "deepspeed.launcher.runner", *options.split()]


@pytest.fixture
def space(space):
    space.dataset("bert")
    space.config(dropout=0)
    started, start = [], space.start
    space.start = lambda *arguments, **options: started.append(start(*arguments, **options)) or started[-1]
    yield space
    for process in (process for process in started if process.poll() is None):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


def finish(*processes):
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return outputs


def assert_equals_one_process(space, steps=6, flags=""):
    space.run(f"pretrain {TRAIN} {flags} --batch_size 8 --output_model_path alone")
    space.assert_same_weights(f"out-{steps}", f"alone-{steps}", atol=1e-5)


def nodes(space, flags):
    address = f"--world_size 2 --master_ip tcp://127.0.0.1:{free_port()} --backend gloo"
    return [space.start(f"{one} {address} --gpu_ranks {rank}", [SCRIPT]) for rank, one in enumerate(flags)]


def training_ranks(space, process):
    metrics = space.folder / "out.metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size, process)
    leaves = (child for child in psutil.Process(process.pid).children(recursive=True) if not child.children())
    return sorted(
        (leaf for leaf in leaves if "resource_tracker" not in " ".join(leaf.cmdline())), key=lambda one: one.pid
    )


def assert_saved_where_it_stopped(space):
    step = space.metrics("out")[-1]["step"]
    assert space.weights("out.state/state.pt")["progress"]["updates"] == step
    assert (space.folder / f"out-{step}").exists()


@pytest.mark.parametrize("launcher", long_except(["spawn", "torchrun", "deepspeed"], "torchrun"))
def test_each_launcher(space, launcher):
    program, flags = {
        "spawn": lambda: ([], "--world_size 2 --gpu_ranks 0 1 --backend gloo"),
        "torchrun": lambda: (torchrun(2), ""),
        "deepspeed": lambda: (deepspeed_launcher(), "--deepspeed --enable_zero3 --world_size 2"),
    }[launcher]()
    (output,) = finish(space.start(f"{TRAIN} --batch_size 4 {flags} --log_path log", [*program, SCRIPT]))
    assert output.count("in 2 processes") == (space.folder / "log").read_text().count("in 2 processes") == 1
    assert "Warning:" not in output
    assert_equals_one_process(space)


@takes_long
def test_two_nodes_started_separately(space):
    finish(*nodes(space, [f"{TRAIN} --batch_size 4"] * 2))
    assert_equals_one_process(space)


@takes_long
def test_nodes_with_different_commands_are_refused(space):
    for process in nodes(space, [TRAIN, f"{TRAIN} --seed 8"]):
        assert process.communicate(timeout=100)[0].endswith("error: ranks 0 and 1 differ in their seed: 7 against 8\n")


@takes_long
def test_three_ranks_resume_bit_for_bit(space):
    train = f"pretrain {TRAIN} --dropout 0.1 --batch_size 3 --world_size 3"
    space.run(f"{train} --output_model_path whole --save_checkpoint_steps 3 --stop_at_step 3")
    space.run(f"{train} --resume_from_checkpoint whole.state")
    space.run(f"{train} --output_model_path whole --overwrite")
    space.assert_same_weights("out-6", "whole-6")


@takes_long
def test_the_deepspeed_twins_of_the_classifier_need_no_launcher(space):
    pytest.importorskip("deepspeed")
    space.write("table.tsv", table(100))
    flags = "--config_path config.json --vocab_path vocab.txt --train_path table.tsv --dev_path table.tsv"
    flags += " --batch_size 8 --learning_rate 1e-3 --output_model_path out"
    finish(space.start(flags, [ROOT / "finetune/run_classifier_deepspeed.py"]))
    assert "deepspeed_scaler" in space.weights("out.state/state.pt")["engine"]
    space.run("infer classifier_deepspeed --deepspeed --load_model_path out --test_path table.tsv --prediction_path p")
    assert (space.folder / "p").read_text().split() == ["label", *"01" * 50]


@takes_long
def test_bad_input_is_one_line_from_any_number_of_ranks(space):
    process = space.start(f"{TRAIN} --world_size 2 --dataset_path absent.pt", [SCRIPT])
    assert process.communicate()[0] == "error: absent.pt: no such file\n"
    assert process.returncode == 2


@pytest.mark.parametrize("victim", long_except(["parent", "rank 1", "torchrun", "deepspeed"], "parent"))
def test_sigterm_saves_at_the_next_update(space, victim):
    program = {"torchrun": lambda: torchrun(2), "deepspeed": deepspeed_launcher}.get(victim, list)()
    process = space.start(f"{ENDLESS} --world_size 2", [*program, SCRIPT])
    ranks = training_ranks(space, process)
    (ranks[1] if victim == "rank 1" else process).terminate()
    assert "--resume continues from there" in process.communicate(timeout=60)[0]
    assert process.returncode
    assert_saved_where_it_stopped(space)


@takes_long
def test_a_killed_rank_ends_the_job(space):
    process = space.start(f"{ENDLESS} --world_size 2", [SCRIPT])
    training_ranks(space, process)[1].kill()
    output = process.communicate(timeout=60)[0]
    assert output.splitlines()[-1].startswith("error: rank 1 was killed by SIGKILL")
    assert "Traceback" not in output
    assert process.returncode == 1


@takes_long
def test_a_machine_that_falls_silent_ends_the_job_within_a_minute(space):
    first, second = nodes(space, [ENDLESS] * 2)
    training_ranks(space, first)[0].send_signal(signal.SIGSTOP)  # Its sockets stay open, and it hosts the store.
    started = time.monotonic()
    assert "has not heard from rank 0" in second.communicate(timeout=90)[0]
    assert second.returncode == 1
    assert time.monotonic() - started < 60


@takes_long
def test_a_short_soak(space):
    finish(space.start("--kills 3 --json soak.json", [ROOT / "benchmarks/kill_soak.py"]))
    results = json.loads(Path("soak.json").read_text())["results"]
    assert [(row["ranks"], row["same_weights"], row["same_metrics"]) for row in results] == [
        (1, True, True),
        (2, True, True),
    ]


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ({"zero_optimisation": {}}, "", "zero_optimization"),
        ({"zero_optimization": {"stage": 4}}, "", "stage"),
        ({"zero_optimization": {"stage": 1}}, "--optimizer adafactor", "stage 0"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "", "offload_param.device"),
        ({"zero_optimization": {"offload_optimiser": {}}}, "", "offload_optimizer"),
        ({"bf16": {"enabled": "false"}}, "", "true or false"),
        ({"gradient_clipping": "high"}, "", "high"),
    ],
)
def test_a_bad_deepspeed_file(space, content, flags, cause):
    space.write("ds.json", json.dumps(content))
    assert cause in space.error(f"pretrain {TRAIN} --dry_run --deepspeed --deepspeed_config ds.json {flags}")


def test_the_log_says_whether_the_flag_or_the_deepspeed_file_won(space):
    content = {
        "gradient_clipping": 1,
        "gradient_accumulation_steps": 4,
        "train_batch_size": "auto",
        "bf16": {"enabled": True},
    }
    space.write("ds.json", json.dumps(content))
    result = space.run(
        f"pretrain {TRAIN} --dry_run --world_size 8 --deepspeed --deepspeed_config ds.json --max_grad_norm 2"
    )
    assert "--max_grad_norm 2.0 wins over gradient_clipping 1 in ds.json" in result.log
    assert "ds.json: gradient_accumulation_steps sets accumulation_steps 4" in result.log
    assert "--precision fp32 wins over bf16.enabled" in result.log
    assert f"in {32 * 4 * 8} examples" in result.out


def test_a_resumed_run_wins_over_the_deepspeed_file(space):
    space.run(f"pretrain {TRAIN} --accumulation_steps 2 --stop_at_step 2")
    space.write("ds.json", '{"gradient_accumulation_steps": 1}')
    log = space.run("pretrain --output_model_path out --resume --dry_run --deepspeed --deepspeed_config ds.json").log
    assert "accumulation_steps 2 wins over gradient_accumulation_steps 1" in log
