import gc
import os
import platform
import sys

# The suite runs in several processes. On models this small, threads within each would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
if platform.machine() == "x86_64":  # So that --precision auto is fp32 on every machine.
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
if not os.environ.get("TEST_GPU"):  # Commands would pick a GPU and bf16, where these tests expect fp32's numbers.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from hypothesis import settings

from tests.support import Workspace

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Otherwise the collector walks through all that torch and transformers have imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def space(tmp_path, monkeypatch):
    """An empty working directory in which to run commands."""
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
