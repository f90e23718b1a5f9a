"""Two one-thread ranks beside one one-thread process, and a rank's memory by ZeRO stage. On the CPU, in fp32.

Memory is the peak heap of rank 1, since rank 0 also holds a whole copy of what it saves. Linux only.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from common import Row, command, new_parser, report, run, training_rate, watch

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
WARM_UP_STEPS = 2
STAGES = {
    "stage 0": "models/deepspeed_zero0_config.json",
    "stage 1": "models/deepspeed_zero1_config.json",
    "stage 2": "models/deepspeed_config.json",
    "stage 3": "models/deepspeed_zero3_config.json",
}


def measure_speed(flags: dict[str, Any], steps: int, rounds: int) -> list[Row]:
    rates: dict[int, list[float]] = {1: [], 2: []}
    own = {"config_path": "bert/mini", "total_steps": WARM_UP_STEPS + steps, "report_steps": 1}
    for _ in range(rounds):
        for ranks, measured in rates.items():
            run(command("pretrain.py", **flags, **own, world_size=ranks), **ONE_THREAD)
            measured.append(training_rate(flags["output_model_path"], WARM_UP_STEPS))
    medians = {ranks: statistics.median(measured) for ranks, measured in rates.items()}
    return [{"ranks": ranks, "tokens_per_second": rate, "ratio": rate / medians[1]} for ranks, rate in medians.items()]


def measure_memory(flags: dict[str, Any], config: str) -> list[Row]:
    own = {"config_path": config, "total_steps": 3, "batch_size": 1, "world_size": 2}
    engines = {"DDP": {}} | {name: {"deepspeed": True, "deepspeed_config": path} for name, path in STAGES.items()}
    return [
        {"engine": name, "heap_mib": watch(command("pretrain.py", **flags, **own, **engine), **ONE_THREAD)["heaps"][-1]}
        for name, engine in engines.items()
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory_config", default="bert/base", help="the model whose memory is measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = {"dataset_path": Path(folder, "dataset.pt")}
        run(command("preprocess.py", corpus_path=arguments.corpus_path, vocab_path=arguments.vocab_path, **dataset))
        flags = dataset | {"output_model_path": Path(folder, "out"), "precision": "fp32"}
        tables = {"speed": measure_speed(flags, arguments.steps, arguments.rounds)}
        tables["memory"] = measure_memory(flags, arguments.memory_config)
    report(tables, {}, arguments.json)


if __name__ == "__main__":
    main()
