"""What the benchmarks share: where things are, how a command is measured, and how results are shown."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("SHARED_DIR", ROOT.parent / "shared"), "data")
CHINESE = DATA / "zh_corpus/CLUECorpusSmall_bert_sampled.txt", DATA / "vocab/google_zh_vocab.txt"
ENGLISH = DATA / "wikitext/train.txt", DATA / "vocab/google_uncased_en_vocab.txt"

Row = dict[str, Any]


def existing_file(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name}: no such file; name your own")
    return Path(name).resolve()


def new_parser(description: str | None, text: tuple[Path, Path] | None = CHINESE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results there")
    if text:
        parser.add_argument("--corpus_path", type=existing_file, default=str(text[0]))
        parser.add_argument("--vocab_path", type=existing_file, default=str(text[1]))
    return parser


def command(script: str, **flags: Any) -> list[str]:
    words = [sys.executable, str(ROOT / script)]
    for name, value in flags.items():
        words += [f"--{name}", *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return words


def run(words: list[str], **environment: str) -> str:
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stderr


class TimedRun(NamedTuple):
    """The wall time of a `train` command, the flags that it chose, and its last row of metrics."""

    seconds: float
    plan: Row
    last: Row


def time_train(output: Path, **flags: Any) -> TimedRun:
    words, started = command("", **flags, output_model_path=output)[2:], time.perf_counter()
    run([sys.executable, "-m", "tencentpretrain", "train", *words], PYTHONPATH=str(ROOT))
    seconds = time.perf_counter() - started
    plan = json.loads(Path(f"{output}.plan/plan.json").read_text())["flags"]
    return TimedRun(seconds, plan, json.loads(Path(f"{output}.metrics.jsonl").read_text().splitlines()[-1]))


def watch(words: list[str], **environment: str) -> Row:
    """Run a command for its wall time, and the peak heap in MiB of it and each child, oldest first. Linux only.

    The heap is anonymous memory. Pages of a memory-mapped file are left out, since the kernel can drop them.
    """
    started, peaks = time.perf_counter(), {}
    process = subprocess.Popen(
        words, env=os.environ | environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peaks |= {pid: max(peaks.get(pid, 0), _heap_kib(pid) / 1024) for pid in _family(process.pid)}
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed")
    return {"seconds": time.perf_counter() - started, "heaps": [peaks[pid] for pid in sorted(peaks)]}


def padded_inputs(batch: Any) -> dict[str, Any]:
    """One of our batches as transformers takes it: padded to the longest row. Labels stand where they are predicted."""
    stream, output, (labels,) = batch.streams["src"], batch.streams[batch.output], batch.labels.values()
    if stream.media is not None:
        return {"pixel_values": stream.media / 127.5 - 1, "labels": labels.values}
    inputs = {"input_ids": stream.layout.pad(stream.ids)}
    if inputs["input_ids"].numel() > stream.layout.tokens:
        inputs["attention_mask"] = stream.layout.pad(stream.ids.new_ones(stream.layout.tokens))
    targets = output.ids.new_full(output.ids.shape, -100).index_copy(0, labels.rows, labels.values)
    return inputs | {"labels": output.layout.pad(targets, -100)}


def training_rate(output: Path, warm_up_steps: int) -> float:
    """Tokens per second of a run that reported every step."""
    rows = list(map(json.loads, Path(f"{output}.metrics.jsonl").read_text().splitlines()))
    first, last = rows[warm_up_steps - 1], rows[-1]
    return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])


def report(tables: dict[str, list[Row]], facts: Row, path: Path | None) -> None:
    model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    facts = {"cpu": model[1] if model else platform.processor(), "cores": os.cpu_count(), **facts}
    print(", ".join(f"{name}: {_cell(value)}" for name, value in facts.items()))
    for rows in tables.values():
        lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")
    if path:
        path.write_text(json.dumps(facts | tables, indent=2) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)


def _family(pid: int) -> list[int]:
    return [pid, *map(int, _read(f"/proc/{pid}/task/{pid}/children").split())]


def _heap_kib(pid: int) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", _read(f"/proc/{pid}/status"))
    return int(found[1]) if found else 0


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
