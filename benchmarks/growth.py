"""Time and heap at ten times the data, and how soon input past a limit is refused under a 4 GB cap. Linux only."""

import resource
import struct
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from common import DATA, ENGLISH, Row, command, new_parser, report, watch

MEMORY_CAP = 4 * 10**9


def repeated(source: Path, times: int, folder: Path) -> Path:
    """Under one header, if it is a table. Passages get ids of their own."""
    lines = source.read_text().splitlines(keepends=True)
    header = lines[: source.suffix == ".tsv"]
    mark = "{}-" if source.name == "evidence.tsv" else ""
    rows = (mark.format(copy) + line for copy in range(times) for line in lines[len(header) :])
    (path := folder / source.name).write_text("".join([*header, *rows]))
    return path


def jobs(times: int, folder: Path) -> dict[str, list[str]]:
    corpus, table, evidence = (
        repeated(source, times, folder) for source in (ENGLISH[0], DATA / "sst2/train.tsv", DATA / "squad/evidence.tsv")
    )
    model, vocabulary = folder / "classifier", {"vocab_path": ENGLISH[1]}
    tuning = {"config_path": "bert/tiny", "dev_path": DATA / "sst2/dev.tsv", "epochs_num": 1, "batch_size": 128}
    return {
        "preprocess": command("preprocess.py", corpus_path=corpus, dataset_path=folder / "dataset.pt", **vocabulary),
        "fine-tune": command(
            "finetune/run_classifier.py", train_path=table, output_model_path=model, **tuning, **vocabulary
        ),
        "predict": command(
            "inference/run_classifier_infer.py", load_model_path=model, test_path=table, prediction_path=folder / "out"
        ),
        "index": command(
            "scripts/build_index.py", load_model_path=model, evidence_path=evidence, index_path=folder / "index"
        ),
    }


def growth(folder: Path) -> Iterator[Row]:
    small, large = ({name: watch(words) for name, words in jobs(times, folder).items()} for times in (1, 10))
    for name, one in small.items():
        other = large[name]
        times = {"seconds": one["seconds"], "seconds_x10": other["seconds"], "ratio": other["seconds"] / one["seconds"]}
        yield {"job": name, **times, "heap_mib": max(one["heaps"]), "heap_mib_x10": max(other["heaps"])}


def refusals(folder: Path) -> Iterator[Row]:
    header = b"IHDR" + struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0)
    chunks = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in (header, b"IDAT"))
    (folder / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    for name, processor, text in (
        ("a line of 300 MB", "lm", "red " * 75_000_000),
        ("JSON a million deep", "lm", '{"text": ' + "[" * 1_000_000),
        ("10 billion pixels", "vit", "label\tpath\n0\thuge.png\n"),
    ):
        (folder / "input").write_text(text)
        words = command("preprocess.py", corpus_path="input", data_processor=processor, vocab_path=ENGLISH[1])
        started = time.perf_counter()
        done = subprocess.run(
            words,
            cwd=folder,
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP)),
        )
        seconds = time.perf_counter() - started
        yield {"input": name, "seconds": seconds, "exit": done.returncode, "message": done.stderr.splitlines()[-1]}


def main() -> None:
    arguments = new_parser(__doc__, text=None).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report({"growth": list(growth(Path(folder))), "refusals": list(refusals(Path(folder)))}, {}, arguments.json)


if __name__ == "__main__":
    main()
