"""One side of a throughput comparison. Each lives in a process of its own, for its own settings and peak memory."""

import functools
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import ROOT, padded_inputs, training_rate
from peers import build_peer, peer_step
from workloads import Flags

sys.path.insert(0, str(ROOT))

import tencentpretrain
from tencentpretrain.batch import Batch
from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.training.flops import FlopCounter
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

RATE = 1e-4
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm")


class Contender(NamedTuple):
    name: str
    flags: tuple[tuple[str, Any], ...]
    """Of our run. A peer takes its data, sizes and `compile` from them."""
    peer: str | None = None
    attention: str = "sdpa"

    @property
    def compiles(self) -> bool:
        return dict(self.flags).get("compile", False)


class Turn(NamedTuple):
    tokens_per_second: float
    flops_per_second: float
    peak_mib: float  # On the CPU, above the process as it was before it had a model.


class Profile(NamedTuple):
    time_in_products: float | None = None  # As a share of the steps' time.
    attention: str | None = None  # The fused operators that ran.
    profile: str | None = None  # torch's table.


class Session:
    """A contender with its model built."""

    def __init__(self, contender: Contender) -> None:
        given = Settings(groups.PRETRAIN, dict(contender.flags))
        self.device = torch.device("cuda:0" if given["gpu_ranks"] else "cpu")
        self.plan = plan = PretrainPlan(given, self.device)
        with torch.device("meta"):
            self.flops = FlopCounter(plan.model())
            if contender.peer:  # Its imports do not count as its memory.
                build_peer(contender.peer, contender.attention, plan.model_config)
        self.idle_mib, self.is_ours = self._peak_mib(), contender.peer is None
        self.step: Callable[[Any], Any]
        if contender.peer is None:
            update = plan.job().engine.update
            self.step = lambda batch: update([batch], [batch.tokens], lambda one, model: model(one), RATE, 1)
            return
        model = build_peer(contender.peer, contender.attention, plan.model_config).to(self.device).train()
        self.step = peer_step(contender.peer, model, plan, contender.compiles, RATE)

    def batches(self, updates: range) -> list[Batch]:
        plan = self.plan
        return [plan.loaders["train"].batch(plan.order.draws(update), plan.config.seed) for update in updates]

    def run(self, batches: list[Batch]) -> Turn:
        inputs = batches if self.is_ours else [padded_inputs(batch.to(self.device)) for batch in batches]
        started = time.perf_counter()
        for one in inputs:
            self.step(one)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        tokens, flops = sum(batch.tokens for batch in batches), sum(map(self.flops, batches))
        return Turn(tokens / seconds, flops / seconds, self._peak_mib() - self.idle_mib)

    def _peak_mib(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


session_of = functools.cache(Session)


def build(contender: Contender) -> None:
    session_of(contender)


def take_turn(contender: Contender, updates: range) -> Turn:
    session = session_of(contender)
    if session.device.type == "cpu":
        return session.run(session.batches(updates))
    session.run(session.batches(updates[:1]))  # Takes back the memory that the last turn gave up.
    turn = session.run(session.batches(updates))
    torch.cuda.empty_cache()
    return turn


def profile(contender: Contender, updates: range) -> Profile:
    session = session_of(contender)
    batches, is_gpu = session.batches(updates), session.device.type == "cuda"
    with torch.profiler.profile() as profiler:
        turn = session.run(batches)
    seconds, operators = sum(batch.tokens for batch in batches) / turn.tokens_per_second, profiler.key_averages()
    clock = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    in_products = sum(getattr(one, clock) for one in operators if one.key in PRODUCTS) / 1e6
    torch.cuda.empty_cache()
    attention = sorted(
        one.key.removeprefix("aten::_") for one in operators if re.fullmatch(r"aten::_.*attention.*backward", one.key)
    )
    table = operators.table(sort_by=clock, row_limit=40, max_name_column_width=80)
    return Profile(in_products / seconds, " ".join(attention) or "plain", table)


def command_turn(flags: Flags, steps: int) -> Turn:
    """`pretrain.py` itself, which also loads its data. The first half of its steps warms it up."""
    tencentpretrain.pretrain(**flags, total_steps=2 * steps, report_steps=steps, learning_rate=RATE, log_level="ERROR")
    return Turn(training_rate(Path(flags["output_model_path"]), 1), 0, 0)


def matmul_peak(device: str, precision: str) -> float:
    """In FLOPs per second: the best of several large square products."""
    size, best = 8192 if device == "cuda" else 2048, float("inf")
    matrix = torch.randn(size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(20):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
