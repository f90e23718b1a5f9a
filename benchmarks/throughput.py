"""Whole training steps in real tokens per second: ours beside transformers, eager and compiled, on the same batches.

The best of the transformers rows is the peer. Contenders take turns, so that a busy machine slows all alike, and each
round brings new batches. workloads.py has the models and sizes.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from common import CHINESE, DATA, Row, existing_file, new_parser, report
from contenders import Contender, Turn, build, command_turn, matmul_peak, profile, take_turn
from workloads import SIZES, WORKLOADS, Flags, make_up_data, prepare_run

COMPILED = {"compile": True}
_FREE = {"deterministic": False}
_ALL_PATHS = ("bf16_residuals", "cudnn_attention", "fp32_accumulation")
SWITCHES = {
    "cpu": [{"fast_paths": ("none",)}, COMPILED | {"fast_paths": ("none",)}],
    # cuDNN's attention is not deterministic, so it is to be compared with the first.
    "cuda": [
        _FREE,
        *(_FREE | {"fast_paths": (name,)} for name in _ALL_PATHS),
        COMPILED | _FREE,
        COMPILED | _FREE | {"fast_paths": _ALL_PATHS},
    ],
}
# On a GPU several compile side by side, but the activations of all would not fit.
_WARMING_AT_ONCE = {"cpu": 1, "cuda": 4}
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["__main__", "torch._dynamo", "transformers.modeling_utils"])


class Race:
    """The contenders of one workload. One that fails, or runs past the deadline, drops out with its reason."""

    def __init__(self, contenders: list[Contender], deadline: float) -> None:
        self.pools = {contender: ProcessPoolExecutor(1, _PROCESSES) for contender in contenders}
        self.failures: dict[Contender, str] = {}
        self.deadline = deadline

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
        return None

    def warm_up(self, contenders: list[Contender], steps: int, at_once: int) -> None:
        with ThreadPoolExecutor(len(contenders)) as threads:
            list(threads.map(lambda one: self.ask(one, build, one), contenders))
        slowest_first = sorted(contenders, key=lambda one: not one.compiles)
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(lambda one: self.ask(one, take_turn, one, range(steps), spare_seconds=20), slowest_first))

    def close(self) -> None:
        for process in multiprocessing.active_children():
            process.kill()
        for pool in self.pools.values():
            pool.shutdown(cancel_futures=True)


def contenders_of(name: str, flags: Flags, arguments: argparse.Namespace) -> list[Contender]:
    contenders = []
    for peer in (one for one in WORKLOADS[name].peers if one not in arguments.without):
        for kind in arguments.attention:
            contenders.append(Contender(f"{peer} {kind}", tuple(flags.items()), peer, kind))
            contenders.append(Contender(f"{peer} {kind} compiled", tuple((flags | COMPILED).items()), peer, kind))
    switches = SWITCHES[arguments.device] if arguments.switches else []
    for changes in ({}, COMPILED, *switches):
        title = " ".join(["ours", *(as_flag(*change) for change in changes.items())])
        contenders.append(Contender(title, tuple((flags | changes).items())))
    return contenders


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no_{name}"
    return " ".join([f"--{name}", *value])


def measure(name: str, size: str, arguments: argparse.Namespace, deadline: float) -> list[Row]:
    """A row per contender. Ours also have the key `profile`."""
    with tempfile.TemporaryDirectory() as folder:
        flags = prepare_run(name, SIZES[size], arguments, Path(folder))
        contenders, command = contenders_of(name, flags, arguments), Contender("pretrain.py", ())
        race, first = Race([*contenders, command], deadline), WORKLOADS[name].warm_up_steps
        race.warm_up(contenders, first, _WARMING_AT_ONCE[arguments.device])
        turns: dict[Contender, list[Turn]] = {contender: [] for contender in contenders}
        for number in range(arguments.rounds):
            updates = range(first + number * arguments.steps, first + (number + 1) * arguments.steps)
            for contender in contenders:
                turns[contender].append(race.ask(contender, take_turn, contender, updates))
        profiles = {one: race.ask(one, profile, one, updates[:2]) for one in contenders if one.peer is None}
        if arguments.command:
            turns[command] = [race.ask(command, command_turn, flags, max(first, arguments.steps))]
        race.close()
    medians = {
        contender: Turn(*map(statistics.median, zip(*own, strict=True))) for contender, own in turns.items() if all(own)
    }
    rates = {one: turn.tokens_per_second for one, turn in medians.items() if one.peer}
    best_peer = max(rates.values(), default=None)
    best_eager_peer = max((rate for one, rate in rates.items() if not one.compiles), default=None)
    rows = []
    for contender in turns:
        turn, (in_products, table) = medians.get(contender, Turn(0, 0, 0)), profiles.get(contender) or (None, None)
        rows.append(
            {
                "workload": name,
                "size": size,
                "contender": contender.name,
                "tokens_per_second": turn.tokens_per_second or None,
                "ratio_to_best_peer": share(turn.tokens_per_second, best_peer),
                "ratio_to_eager_peer": share(turn.tokens_per_second, best_eager_peer),
                "share_of_matmul_peak": share(turn.flops_per_second, arguments.peak),
                "time_in_products": in_products,
                "peak_mib": turn.peak_mib or None,
                "failure": race.failures.get(contender),
                "profile": table,
            }
        )
    return rows


def share(part: float, whole: float | None) -> float | None:
    return part / whole if part and whole else None


def save(rows: list[Row], facts: Row, arguments: argparse.Namespace) -> None:
    shown = [{key: value for key, value in row.items() if key != "profile"} for row in rows]
    report({"results": shown}, facts, arguments.json)
    profiled = [row for row in rows if row["profile"] and row["ratio_to_best_peer"]]
    if arguments.profile and profiled:
        slowest = min(profiled, key=lambda row: row["ratio_to_best_peer"])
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
    parser.add_argument("--switches", action="store_true", help="also try each switchable fast path on and off")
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
    arguments.peak = matmul_peak(arguments.device, arguments.precision)
    facts = {
        "device": torch.cuda.get_device_name() if arguments.gpu else "cpu",
        "precision": arguments.precision,
        "matmul_peak_gflops": arguments.peak / 1e9,
        **{name: version(name) for name in ("torch", "transformers")},
    }
    left = [(name, size) for size in arguments.sizes for name in arguments.workloads]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.made_up_data:
            vars(arguments).update(make_up_data(Path(folder), with_images="vit" in arguments.workloads))
        while left and time.monotonic() < deadline - 45:
            rows += measure(*left.pop(0), arguments, deadline)
            save(rows, facts | {"left_out": [" ".join(pair) for pair in left]}, arguments)
    if not any(row["ratio_to_best_peer"] for row in rows):
        sys.exit("nothing was measured")


if __name__ == "__main__":
    main()
