"""Signals, kills, full disks and divergence, on real processes."""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support import documents, long_except, untimed, wait_until

TRAIN = "pretrain --config_path config.json --batch_size 4 --learning_rate 1e-3 --total_steps 120 --report_steps 3"


@pytest.fixture
def bert(space):
    space.dataset("bert")
    space.config()


def start_training(space, flags, until):
    process = space.start(f"{TRAIN} --output_model_path out --resume {flags}")
    wait_until(lambda: list(space.folder.glob(until)), process)
    return process


def assert_resumes_as_if_unbroken(space):
    for path in [*space.folder.glob("out-*"), *space.folder.glob("out.state/*.pt")]:
        assert torch.load(path, weights_only=True)
    space.run(f"{TRAIN} --output_model_path out --resume --save_checkpoint_steps 1000")
    space.run(f"{TRAIN} --output_model_path whole")
    space.assert_same_weights("out-120", "whole-120")
    assert untimed(space.metrics("out")) == untimed(space.metrics("whole"))
    assert not list(space.folder.rglob("*.partial"))
    kept = sorted(path.name.partition("-")[0] for path in space.folder.glob("out.state/*"))
    assert kept == ["lock", "optimizer", "state.pt", "weights"]


@pytest.mark.usefixtures("bert")
def test_sigkill_between_and_inside_saves(space):
    for moment in ("out-9", ".out-*.partial", "out.state/.optimizer-*.partial"):
        process = start_training(space, "--save_checkpoint_steps 1", moment)
        process.kill()
        process.communicate()
    assert_resumes_as_if_unbroken(space)


@pytest.mark.usefixtures("bert")
@pytest.mark.parametrize("number", long_except([signal.SIGTERM, signal.SIGINT], signal.SIGINT))
def test_a_polite_signal_saves_first(space, number):
    process = start_training(space, "--save_checkpoint_steps 5", "out-5")
    process.send_signal(number)
    assert "--resume continues" in process.communicate()[0].splitlines()[-1]
    assert process.returncode == 128 + number
    assert_resumes_as_if_unbroken(space)


@pytest.mark.usefixtures("bert")
def test_a_full_disk_spares_the_last_save(space):
    space.run(f"{TRAIN} --output_model_path out --stop_at_step 10")
    limit = next(space.folder.glob("out.state/optimizer-*")).stat().st_size * 3 // 4
    process = space.start(
        f"{TRAIN} --output_model_path out --resume --save_checkpoint_steps 20",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert re.match(r"error: out.state/optimizer-.*: cannot be written", process.communicate()[0].splitlines()[-1])
    assert process.returncode
    assert_resumes_as_if_unbroken(space)


@pytest.mark.usefixtures("bert")
def test_two_runs_cannot_share_an_output_path(space):
    process = start_training(space, "--save_checkpoint_steps 5 --total_steps 100000", "out.state/state.pt")
    try:
        assert "another process" in space.error(f"{TRAIN} --output_model_path out --overwrite")
    finally:
        process.kill()
        process.communicate()


@pytest.mark.usefixtures("bert")
@pytest.mark.parametrize(("rate", "cause"), [(1e30, ".*weight is no longer"), (1e10, "the (loss|gradient) is not")])
def test_divergence_names_the_step_and_saves_no_nan(space, rate, cause):
    message = space.error(f"{TRAIN} --output_model_path out --learning_rate {rate} --save_checkpoint_steps 1", code=1)
    saved = list(space.folder.glob("out-*"))
    assert saved
    assert re.match(f"error: step {len(saved) + 1}: {cause}", message)
    assert all(weight.isfinite().all() for name in saved for weight in space.weights(name).values())


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the workers through /proc")
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_a_death_in_preprocessing_ends_it_and_leaves_no_files(space, victim):
    space.vocabulary()
    space.write("corpus.txt", (documents() + "\n") * 3000)
    process = space.start("preprocess --corpus_path corpus.txt --vocab_path vocab.txt --processes_num 2")
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    wait_until(lambda: len(children.read_text().split()) == 2, process)
    time.sleep(0.2)
    os.kill(
        *(
            (int(children.read_text().split()[0]), signal.SIGKILL)
            if victim == "worker"
            else (process.pid, signal.SIGTERM)
        )
    )
    output = process.communicate(timeout=60)[0]  # Returns once no process holds the pipe.
    assert process.returncode
    assert output.startswith("error: a worker process died" if victim == "worker" else "error: stopped by SIGTERM")
    assert sorted(path.name for path in space.folder.iterdir()) == ["corpus.txt", "vocab.txt"]


HALF_A_RESULT = """
import multiprocessing.connection, os, signal, struct

parent, send = os.getpid(), multiprocessing.connection.Connection._send_bytes

def die_halfway(self, data):
    if os.getpid() == parent:
        return send(self, data)
    self._send(struct.pack("!i", len(data)) + bytes(data[:10]))
    os.kill(os.getpid(), signal.SIGKILL)

multiprocessing.connection.Connection._send_bytes = die_halfway
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the plugin")
def test_a_worker_that_dies_while_it_sends_a_result(space):
    space.vocabulary()
    space.write("corpus.txt", (documents() + "\n") * 100)
    space.write("dying.py", HALF_A_RESULT)
    process = space.start(
        "preprocess --corpus_path corpus.txt --vocab_path vocab.txt --processes_num 2 --plugins dying.py"
    )
    try:
        assert process.communicate(timeout=30)[0].startswith("error: a worker process died")
    finally:
        process.kill()
    assert process.returncode == 1
    assert not list(space.folder.glob("*dataset.pt*"))
