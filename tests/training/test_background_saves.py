"""A save goes on beside training, and counts only when it is whole."""

import threading

import pytest

from tencentpretrain.checkpoint import share_storage
from tencentpretrain.checkpoint.state import read_state
from tencentpretrain.engines.native import NativeEngine

TRAIN = "pretrain --config_path config.json --total_steps 4 --learning_rate 1e-3 --save_checkpoint_steps 2"


@pytest.fixture(autouse=True)
def bert(space):
    space.dataset()
    space.config()


def test_the_next_batch_runs_while_the_save_waits_and_does_not_change_it(space, monkeypatch):
    space.run(f"{TRAIN} --output_model_path stopped --stop_at_step 2")
    write, backward = share_storage.write_torch_file, NativeEngine._backward
    passes, third_pass, seen = [], threading.Event(), []

    def counting(engine, loss):
        backward(engine, loss)
        passes.append(loss)
        if len(passes) == 3:
            third_pass.set()

    def held_up(path, content):
        seen.append((third_pass.wait(60), (space.folder / "out.state/state.pt").exists()))
        write(path, content)

    monkeypatch.setattr(NativeEngine, "_backward", counting)
    monkeypatch.setattr(share_storage, "write_torch_file", held_up)
    space.run(f"{TRAIN} --output_model_path out")
    assert seen == [(True, False), (True, False), (True, True), (True, True)]
    space.assert_same_weights("out-2", "stopped-2")


def test_a_missing_share_is_named(space):
    space.run(f"{TRAIN} --output_model_path out --stop_at_step 2")
    (path,) = space.folder.glob("out.state/optimizer-*")
    path.unlink()
    for command in (f"{TRAIN} --output_model_path out --resume", "info out.state"):
        assert f"{path.name}: is missing" in space.error(command)


def test_an_earlier_run_is_moved_aside_with_its_shares(space):
    for _ in range(2):
        space.run(f"{TRAIN} --output_model_path out")
    read_state(space.folder / "out.earlier-1/out.state").check_files()
    assert len(list(space.folder.glob("out.state/*.pt"))) == 3
