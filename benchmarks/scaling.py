"""Two one-thread ranks beside one one-thread process, on the CPU in fp32. Linux only.

`speed` is that of DDP on a small model. `engines` trains a model of 400 million parameters with a save half way, and
gives the peak heap of the fullest process, the rate, and how much longer the step with the save took than the others.
With --earlier, a checkout of another commit also runs under ZeRO 3, to compare the saves.
"""

import itertools
import json
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from common import Row, command, new_parser, report, run, training_rate, watch

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
WARM_UP_STEPS = 2
LARGE = {"config_path": "llama2/7b", "layers_num": 28, "emb_size": 1024, "hidden_size": 1024, "heads_num": 16}
LARGE |= {"feedforward_size": 2816, "batch_size": 1}
ZERO_3 = {"world_size": 2, "deepspeed": True, "deepspeed_config": "models/deepspeed_zero3_config.json"}
ENGINES = {
    "alone": {},
    "fsdp": {"world_size": 2, "fsdp": True},
    "zero3": ZERO_3,
    "tensor": {"world_size": 2, "tensor_model_parallel_size": 2},
    "pipeline": {"world_size": 2, "pipeline_model_parallel_size": 2, "accumulation_steps": 2},
}
UPDATES, SAVED_UPDATE = 5, 3


def measure_speed(flags: dict[str, Any], steps: int, rounds: int) -> list[Row]:
    rates: dict[int, list[float]] = {1: [], 2: []}
    own = {"config_path": "fast/gpt_mini", "total_steps": WARM_UP_STEPS + steps, "report_steps": 1, "overwrite": True}
    for _ in range(rounds):
        for ranks, measured in rates.items():
            run(command("pretrain.py", **flags, **own, world_size=ranks), **ONE_THREAD)
            measured.append(training_rate(flags["output_model_path"], WARM_UP_STEPS))
    medians = {ranks: statistics.median(measured) for ranks, measured in rates.items()}
    return [{"ranks": ranks, "tokens_per_second": rate, "ratio": rate / medians[1]} for ranks, rate in medians.items()]


def note_reports(metrics: Path, moments: list[float]) -> None:
    """Note when each update is reported. The run's own clock leaves saving out."""
    while len(moments) < UPDATES:
        time.sleep(0.02)
        if metrics.exists() and metrics.read_bytes().count(b"\n") > len(moments):
            moments.append(time.perf_counter())


def measure_engine(name: str, flags: dict[str, Any], checkout: Path | None = None) -> Row:
    steps, output, moments = flags.get("accumulation_steps", 1), flags["output_model_path"], list[float]()
    shutil.rmtree(output.parent, ignore_errors=True)
    length = {"total_steps": UPDATES * steps, "report_steps": steps, "save_checkpoint_steps": SAVED_UPDATE * steps}
    words, metrics = command("pretrain.py", **flags, **length, **LARGE), Path(f"{output}.metrics.jsonl")
    if checkout:
        words[1] = str(checkout / "pretrain.py")
    threading.Thread(target=note_reports, args=(metrics, moments), daemon=True).start()
    heaps = watch(words, **ONE_THREAD, PYTHONPATH=str(Path(words[1]).parent))["heaps"]
    seconds = [after - before for before, after in itertools.pairwise(moments)]
    usual = statistics.mean(seconds[: SAVED_UPDATE - 1])
    tokens = json.loads(metrics.read_text().splitlines()[-1])["tokens"] / UPDATES
    stall = sum(own - usual for own in seconds[SAVED_UPDATE - 1 :])  # A save in the background may slow two updates.
    row = {"engine": name, "heap_mib": max(heaps), "update_seconds": usual, "tokens_per_second": tokens / usual}
    print(json.dumps(row | {"seconds": seconds}), flush=True)
    return row | {"stall_seconds": stall}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="of `speed`; 0 leaves it out")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seq_length", type=int, default=128)
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT")
    arguments, tables = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        dataset = {"dataset_path": Path(folder, "dataset.pt")}
        text = {"corpus_path": arguments.corpus_path, "vocab_path": arguments.vocab_path}
        rows = {"data_processor": "lm", "full_sentences": True, "seq_length": arguments.seq_length}
        run(command("preprocess.py", **text, **rows, **dataset))
        flags = dataset | {"output_model_path": Path(folder, "run/out"), "precision": "fp32"}
        if arguments.rounds:
            tables["speed"] = measure_speed(flags, arguments.steps, arguments.rounds)
        tables["engines"] = [measure_engine(name, flags | ENGINES[name]) for name in arguments.engines]
        if arguments.earlier:
            tables["engines"].append(measure_engine("earlier zero3", flags | ZERO_3, arguments.earlier))
    report(tables, {}, arguments.json)


if __name__ == "__main__":
    main()
