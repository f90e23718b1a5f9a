"""Worker processes: their order, their errors, and their ends."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tencentpretrain.data.workers import map_in_order
from tencentpretrain.errors import InputError
from tests.support import takes_long, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers, and finds them through /proc")

TRAIN = "pretrain --config_path config.json --batch_size 4 --total_steps 100000 --loader_workers 2"


def _with_a_child(number):
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    return number + child.exitcode


class _Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def _fail_oddly(_):
    raise _Unpicklable("this", "that")


def test_a_plugins_work_may_start_processes_and_raise_anything():
    assert list(map_in_order(_with_a_child, [1], 1)) == [(1, 1)]
    with pytest.raises(RuntimeError, match="_Unpicklable: this and that"):
        list(map_in_order(_fail_oddly, [1], 1))


def test_inputs_and_results_larger_than_a_pipe_keep_their_order():
    inputs = [bytes([number]) * 2_000_000 for number in range(12)]
    assert list(map_in_order(lambda one: one * 2, inputs, 2)) == [(one, one * 2) for one in inputs]


def test_an_error_comes_at_its_turn_as_one_line_and_busy_workers_are_not_awaited():
    def work(number):
        if number == 2:
            raise InputError("row 2: is bad")
        time.sleep(600 if number > 2 else 0)
        return number

    others = set(multiprocessing.active_children())
    results = map_in_order(work, range(20), 2)
    assert [next(results), next(results)] == [(0, 0), (1, 1)]
    with pytest.raises(InputError) as raised:
        next(results)
    assert str(raised.value) == "row 2: is bad"
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(
    ("kill", "number"),
    [
        (os.killpg, signal.SIGINT),
        pytest.param(os.killpg, signal.SIGTERM, marks=takes_long),
        pytest.param(os.kill, signal.SIGKILL, marks=takes_long),
    ],
)
def test_loader_workers_end_with_their_run_which_saves_if_it_can(space, kill, number):
    space.dataset("bert")
    space.config()
    process = space.start(f"{TRAIN} --output_model_path out")
    try:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        wait_until(lambda: len(children.read_text().split()) == 2, process)
        time.sleep(0.5)
        kill(process.pid, number)
        output = process.communicate(timeout=60)[0]  # Returns once no worker holds the pipe.
    finally:
        process.kill()
    assert "Traceback" not in output
    if number == signal.SIGKILL:
        assert process.returncode == -number
    else:
        assert process.returncode == 128 + number
        assert len(list(space.folder.glob("out-*"))) == 1, output
