"""Whole training steps in real tokens per second: ours beside transformers, eager and compiled, on the same batches.

The best of the transformers rows is the peer. Contenders take turns, so that a busy machine slows all alike, and each
round brings new batches. workloads.py has the models and sizes.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from common import CHINESE, DATA, Row, existing_file, new_parser, report
from contenders import Contender, Profile, Turn, build, command_turn, matmul_peak, profile, take_turn
from workloads import SIZES, WORKLOADS, Flags, make_up_data, prepare_run

COMPILED = {"compile": True}
_FREE = {"deterministic": False}
_ALL_PATHS = ("bf16_residuals", "cudnn_attention", "fp32_accumulation")
_GPU_SWITCHES = [
    {"fast_paths": ("bf16_residuals",)},
    {"fast_paths": ("fp32_accumulation",)},
    _FREE,
    _FREE | {"fast_paths": ("cudnn_attention",)},
]
SWITCHES = {
    "cpu": [{"fast_paths": ("none",)}, COMPILED | {"fast_paths": ("none",)}],
    "cuda": [*_GPU_SWITCHES, *(COMPILED | one for one in _GPU_SWITCHES), COMPILED | _FREE | {"fast_paths": _ALL_PATHS}],
}
# On a GPU several compile side by side, but the activations of all would not fit.
_WARMING_AT_ONCE = {"cpu": 1, "cuda": 4}
_LEAST_SECONDS = 75  # With less left, a peer would not finish compiling.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["__main__", "torch._dynamo", "transformers.modeling_utils"])


class Race:
    """The contenders of one workload. One that fails, or runs past the deadline, drops out with its reason."""

    def __init__(self, contenders: list[Contender], deadline: float) -> None:
        self.pools = {contender: ProcessPoolExecutor(1, _PROCESSES) for contender in contenders}
        self.failures: dict[Contender, str] = {}
        self.deadline = deadline
        self._process_ids = {contender: pool.submit(os.getpid) for contender, pool in self.pools.items()}

    def ask(self, contender: Contender, job: Callable[..., Any], *arguments: Any, spare_seconds: float = 0) -> Any:
        if contender in self.failures:
            return None
        seconds = self.deadline - spare_seconds - time.monotonic()
        try:
            return self.pools[contender].submit(job, *arguments).result(seconds if seconds < math.inf else None)
        except TimeoutError:
            self.failures[contender] = "out of time"
        except Exception as error:
            self.failures[contender] = f"{type(error).__name__}: {error}".splitlines()[0]
        self._stop(contender)  # Or it would keep its memory, and work on while the others are timed.
        return None

    def warm_up(self, contenders: list[Contender], steps: int, at_once: int) -> None:
        with ThreadPoolExecutor(len(contenders)) as threads:
            list(threads.map(lambda one: self.ask(one, build, one), contenders))
        slowest_first = sorted(contenders, key=lambda one: not one.compiles)
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(lambda one: self.ask(one, take_turn, one, range(steps), spare_seconds=20), slowest_first))

    def close(self) -> None:
        for contender, pool in self.pools.items():
            pool.shutdown(wait=contender not in self.failures, cancel_futures=True)

    def _stop(self, contender: Contender) -> None:
        with contextlib.suppress(ProcessLookupError, BrokenProcessPool):
            os.kill(self._process_ids[contender].result(), signal.SIGKILL)


def contenders_of(name: str, flags: Flags, arguments: argparse.Namespace) -> list[Contender]:
    contenders = []
    for peer in (one for one in WORKLOADS[name].peers if one not in arguments.without):
        for kind in arguments.attention:
            contenders.append(Contender(f"{peer} {kind}", tuple(flags.items()), peer, kind))
            contenders.append(Contender(f"{peer} {kind} compiled", tuple((flags | COMPILED).items()), peer, kind))
    switches = SWITCHES[arguments.device] if name in arguments.switches else []
    for changes in ({}, COMPILED, *switches):
        title = " ".join(["ours", *(as_flag(*change) for change in changes.items())])
        contenders.append(Contender(title, tuple((flags | changes).items())))
    return contenders


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    return " ".join([f"--{name}", *value])


def measure(name: str, size: str, arguments: argparse.Namespace, deadline: float) -> list[Row]:
    """A row per contender."""
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare_run(name, SIZES[size], arguments, Path(folder))
        contenders, command = contenders_of(name, flags, arguments), Contender("pretrain.py", ())
        race, first = Race([*contenders, command], deadline), WORKLOADS[name].warm_up_steps
        race.warm_up(contenders, first, _WARMING_AT_ONCE[arguments.device])
        rounds: list[dict[Contender, Turn | None]] = []
        for number in range(arguments.rounds):
            updates = range(first + number * arguments.steps, first + (number + 1) * arguments.steps)
            rounds.append({one: race.ask(one, take_turn, one, updates) for one in contenders})
        medians = {one: median_of([turns[one] for turns in rounds]) for one in contenders}
        profiles = {one: race.ask(one, profile, one, updates[:2]) for one in contenders if one.peer is None}
        if arguments.command:
            medians[command] = median_of([race.ask(command, command_turn, flags, max(first, arguments.steps))])
        race.close()
    peer_rates = {one: turn.tokens_per_second for one, turn in medians.items() if one.peer}
    best_peer = best_of(list(peer_rates.values()))
    best_eager_peer = best_of([rate for one, rate in peer_rates.items() if not one.compiles])
    return [
        {
            "workload": name,
            "size": size,
            "contender": contender.name,
            "tokens_per_second": turn.tokens_per_second or None,
            "ratio_to_best_peer": share(turn.tokens_per_second, best_peer),
            "ratio_to_eager_peer": share(turn.tokens_per_second, best_eager_peer),
            "gflops": turn.flops_per_second / 1e9 or None,
            "share_of_matmul_peak": None,  # Filled in when the highest peak so far is known.
            "peak_mib": turn.peak_mib or None,
            **(profiles.get(contender) or Profile())._asdict(),
            "failure": race.failures.get(contender),
        }
        for contender, turn in medians.items()
    ]


def median_of(turns: list[Turn | None]) -> Turn:
    """Of the turns that were finished."""
    finished = [turn for turn in turns if turn] or [Turn(0, 0, 0)]
    return Turn(*map(statistics.median, zip(*finished, strict=True)))


def best_of(rates: list[float]) -> float | None:
    """Unknown if a peer dropped out, since that one may be the best."""
    return max(rates) if rates and all(rates) else None


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part and whole else None


def save(rows: list[Row], facts: Row, arguments: argparse.Namespace) -> None:
    for row in rows:
        row["share_of_matmul_peak"] = share(row["gflops"], facts["matmul_peak_gflops"])
    shown = [{key: value for key, value in row.items() if key != "profile"} for row in rows]
    report({"results": shown}, facts, arguments.json)
    profiled = [row for row in rows if row["profile"] and row["ratio_to_eager_peer"]]
    if arguments.profile and profiled:
        slowest = min(profiled, key=lambda row: row["ratio_to_best_peer"] or row["ratio_to_eager_peer"])
        title = f"{slowest['workload']}, {slowest['size']}, {slowest['contender']}"
        arguments.profile.write_text(f"{title}\n{slowest['profile']}")


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--corpus_path", default=CHINESE[0])
    parser.add_argument("--vocab_path", default=CHINESE[1])
    parser.add_argument("--images_path", default=DATA / "images/train.tar.gz", help="an archive with train/<class>/")
    parser.add_argument("--made_up_data", action="store_true", help="random text and images in place of those three")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, help="default: small and wide, or gpu with --gpu")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"], help="the peers' kinds")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out, such as BERT")
    parser.add_argument(
        "--switches", nargs="+", default=[], choices=WORKLOADS, help="on these, try each fast path on and off"
    )
    parser.add_argument("--command", action="store_true", help="also time pretrain.py, which loads its own data")
    parser.add_argument("--rounds", type=int, default=3, help="turns per contender; the median counts")
    parser.add_argument("--steps", type=int, default=4, help="steps per turn")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop by then, and list what was left out")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="save a profile of our slowest row there")
    arguments = parser.parse_args()
    if arguments.gpu and not torch.cuda.is_available():
        parser.error("--gpu: torch sees no GPU")
    try:
        if not arguments.made_up_data:
            for path in (arguments.corpus_path, arguments.vocab_path):
                existing_file(path)
    except argparse.ArgumentTypeError as error:
        parser.error(f"{error}, or pass --made_up_data")
    arguments.device = "cuda" if arguments.gpu else "cpu"
    arguments.sizes = arguments.sizes or (["gpu"] if arguments.gpu else ["small", "wide"])
    return arguments


def main() -> None:
    arguments, rows = parse_arguments(), []
    deadline = time.monotonic() + 60 * arguments.minutes
    facts = {
        "device": torch.cuda.get_device_name() if arguments.gpu else "cpu",
        "precision": arguments.precision,
        "matmul_peak_gflops": 0.0,
        **{name: version(name) for name in ("torch", "transformers")},
    }
    left = [(name, size) for size in arguments.sizes for name in arguments.workloads]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.made_up_data:
            vars(arguments).update(make_up_data(Path(folder), with_images="vit" in arguments.workloads))
        while left and time.monotonic() < deadline - _LEAST_SECONDS:
            # A shared machine has slow spells, and a peak that was measured in one would flatter every row.
            peak = matmul_peak(arguments.device, arguments.precision) / 1e9
            facts["matmul_peak_gflops"] = max(facts["matmul_peak_gflops"], peak)
            rows += measure(*left.pop(0), arguments, deadline)
            save(rows, facts | {"left_out": [" ".join(pair) for pair in left]}, arguments)
    if not any(row["tokens_per_second"] for row in rows):
        sys.exit("nothing was measured")


if __name__ == "__main__":
    main()
