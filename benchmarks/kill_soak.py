"""Kill a run again and again with SIGKILL, resume it each time, and compare the end with an unbroken run's.

A kill falls during start-up, at a random moment of training, or as soon as a save has begun. With two ranks the victim
is the parent or either rank. Exits 1 unless weights are bit-identical and the metrics have no gap or repeat.
"""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
from common import Row, command, new_parser, report, run

STEPS_PER_KILL = 12
SMALL = {"config_path": "bert/tiny", "emb_size": 64, "hidden_size": 64, "feedforward_size": 128, "batch_size": 4}


def kill_once(words: list[str], output: Path, rng: random.Random) -> bool:
    """Whether the kill left a half-written file, that is, fell inside a save."""

    def partial_files() -> set[Path]:
        return set(output.parent.rglob("*.partial"))

    def steps_logged() -> int:
        with contextlib.suppress(FileNotFoundError):
            return len(Path(f"{output}.metrics.jsonl").read_bytes().splitlines())
        return 0

    earlier, logged = partial_files(), steps_logged()
    process = psutil.Popen(words, stderr=subprocess.PIPE)
    moment = rng.choices(["start-up", "training", "saving"], [1, 4, 4])[0]
    if moment == "start-up":
        time.sleep(rng.uniform(0, 3))
    else:
        goal = logged + rng.randint(1, STEPS_PER_KILL - 4)
        while process.poll() is None and (steps_logged() < goal or (moment == "saving" and partial_files() <= earlier)):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02) if moment == "training" else 0)
    if process.poll() is not None:
        sys.exit(f"the run ended before it could be killed:\n{process.communicate()[1].decode()}")
    ranks = [child for child in process.children() if "--multiprocessing-fork" in child.cmdline()]
    rng.choice([process, *ranks]).kill()
    process.communicate(timeout=60)  # Returns once every process of the job has closed the pipe.
    return bool(partial_files() - earlier)


def results(output: Path, steps: int) -> tuple[dict[str, bytes], list[Row]]:
    weights = {name: tensor.numpy().tobytes() for name, tensor in torch.load(f"{output}-{steps}").items()}
    rows = map(json.loads, Path(f"{output}.metrics.jsonl").read_text().splitlines())
    return weights, [row | {"seconds": None, "tokens_per_second": None} for row in rows]


def soak(flags: dict[str, Any], folder: Path, ranks: int, kills: int, rng: random.Random) -> Row:
    steps = STEPS_PER_KILL * (kills + 2)
    flags = flags | {"world_size": ranks, "total_steps": steps, "report_steps": 1, "learning_rate": 3e-4}
    flags |= {"save_checkpoint_steps": 3, "keep_checkpoints": 2, "eval_steps": 10, "resume": True}
    whole, broken = (folder / f"{name}{ranks}" / "out" for name in ("whole", "broken"))
    run(command("pretrain.py", **flags, output_model_path=whole))
    words = command("pretrain.py", **flags, output_model_path=broken)
    inside_saves = sum(kill_once(words, broken, rng) for _ in range(kills))
    run(words)
    (weights, rows), (expected_weights, expected_rows) = results(broken, steps), results(whole, steps)
    same = {"same_weights": weights == expected_weights, "same_metrics": rows == expected_rows}
    return {"ranks": ranks, "kills": kills, "inside_saves": inside_saves, **same}


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--fsdp", action="store_true", help="shard the model over the ranks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(arguments.seed)
        corpus, vocabulary, dataset = (folder / file for file in ("corpus.txt", "vocab.txt", "dataset.pt"))
        corpus.write_text("\n".join(topics.values())[:100_000], encoding="utf-8")
        run(command("scripts/build_vocab.py", corpus_path=corpus, output_path=vocabulary, delimiter="wordpiece"))
        run(command("preprocess.py", corpus_path=corpus, vocab_path=vocabulary, dataset_path=dataset, seq_length=64))
        flags = SMALL | {"dataset_path": dataset} | ({"fsdp": True} if arguments.fsdp else {})
        rows = [soak(flags, folder, ranks, arguments.kills, rng) for ranks in arguments.ranks]
    report({"results": rows}, {}, arguments.json)
    sys.exit(not all(row["same_weights"] and row["same_metrics"] for row in rows))


if __name__ == "__main__":
    main()
