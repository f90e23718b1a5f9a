"""How ranks meet, watch each other and part."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tencentpretrain.runtime import group
from tencentpretrain.runtime.place import Place
from tests.support import takes_long

BLOCKED = """
import time, torch.distributed
from tencentpretrain.engines.native import NativeEngine

def step(self):
    if torch.distributed.get_rank() == 1:
        raise MemoryError
    time.sleep(600)

NativeEngine._step = step
torch.distributed.destroy_process_group = lambda group=None: group or time.sleep(600)
"""
UNSAVED = """
from tencentpretrain.checkpoint.weights import Outline

def write(*_):
    raise MemoryError

Outline.write = write
"""
# On one core, and with the GIL held for long, gloo's threads come late to their tensors.
QUICK_EXITS = """
import gc, os, sys, torch, torch.distributed as dist
from tencentpretrain.runtime import group

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.setswitchinterval(5)
gc.freeze()
for attempt in range(50):
    for rank in (0, 1):
        if not os.fork():
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
            torch.still_held = dist.group.WORLD
            dist.all_gather_object([None, None], rank)
            dist.all_reduce(torch.ones(3))
            group.leave()
            sys.exit()
    print(os.wait()[1], os.wait()[1], flush=True)
"""


def test_restarted_ranks_agree_on_new_keys_without_counting_restarts():
    store, names = dist.HashStore(), set()

    def join(rank):
        time.sleep(0.02 * rank)  # Rank 0 first meets the tickets of the attempt before.
        return group.name_attempt(store, Place(rank, rank, 3, "env://"))

    for attempt in range(1, 4):
        with ThreadPoolExecutor(3) as pool:
            names |= set(pool.map(join, range(3)))
        assert len(names) == attempt


def test_the_heartbeat_does_not_grow_the_file_that_ranks_meet_in(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "_BEAT_SECONDS", 0.01)
    monkeypatch.setattr(group, "_SILENT_BEATS", 10**6)
    with group.joined(Place(0, 0, 1, f"file://{tmp_path}/store"), "gloo"):
        size, beats = (tmp_path / "store").stat().st_size, tmp_path / "store.beats.0"
        while not beats.exists() or int(beats.read_text() or 0) < 10:
            time.sleep(0.01)
        assert (tmp_path / "store").stat().st_size == size


@takes_long
@pytest.mark.parametrize("fault", [BLOCKED, UNSAVED], ids=["leaving the group blocks", "in a background save"])
def test_the_cause_of_one_ranks_failure_is_told(space, fault):
    space.dataset()
    space.config()
    space.write("fault.py", fault)
    train = "pretrain --config_path config.json --output_model_path out --world_size 2 --save_checkpoint_steps 2"
    process = space.start(f"{train} --plugins fault.py")
    try:
        assert process.communicate(timeout=100)[0].splitlines()[-1].startswith("error: out of memory")
    finally:
        process.kill()


@takes_long
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and pins itself to a core")
def test_ranks_that_exit_right_after_a_collective_do_not_abort(space):
    process = space.start("", [space.write("exits.py", QUICK_EXITS)])
    assert process.communicate(timeout=300)[0].split() == ["0"] * 100
