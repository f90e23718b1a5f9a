"""Preprocessing beside the `tokenizers` library alone, and how both commands scale with the corpus. Linux only.

Rates are megabytes of corpus per CPU-second, with the start-up (the time for two lines) taken off. Large corpora are
made by repeating the given one, which would flatter a cache; so rates are measured on the corpus as it is.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from common import CHINESE, ENGLISH, ROOT, Row, command, existing_file, new_parser, report, watch

sys.path.insert(0, str(ROOT))
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pyarrow
from pyarrow import parquet
from tokenizers import BertWordPieceTokenizer, Tokenizer

from tencentpretrain import cli


def measure_rate(corpus: Path, vocabulary: Path, folder: Path, rounds: int) -> Row:
    peer, stub, dataset = BertWordPieceTokenizer(str(vocabulary)), folder / "stub.txt", folder / "dataset.pt"
    stub.write_text("a\nb\n\nc\nd\n")

    def our_seconds(path: Path) -> float:
        flags = {"corpus_path": path, "vocab_path": vocabulary, "dataset_path": dataset, "log_level": "ERROR"}
        started = time.process_time()
        if cli.run(["preprocess", *command("", **flags)[2:]]):
            sys.exit(1)
        return time.process_time() - started

    def peer_seconds() -> float:
        started, lines = time.process_time(), corpus.read_text().split("\n")
        for start in range(0, len(lines), 1000):
            _ = [one.ids for one in peer.encode_batch(lines[start : start + 1000], add_special_tokens=False)]
        return time.process_time() - started

    our_seconds(stub)  # Imports.
    vocabulary_bytes, megabytes = dataset.stat().st_size, corpus.stat().st_size / 1e6
    turns = [(-our_seconds(stub) + our_seconds(corpus), peer_seconds()) for _ in range(rounds)]
    ours, theirs = (megabytes / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    size = (dataset.stat().st_size - vocabulary_bytes) / corpus.stat().st_size
    return {"corpus": corpus.name, "ours": ours, "tokenizers": theirs, "ratio": ours / theirs, "size_ratio": size}


def measure_bpe(corpus: Path, folder: Path, rounds: int) -> Row:
    """Time a byte-level BPE that was trained on the corpus, by the clock, with every core on both sides."""
    vocabulary, stub, cores = folder / "tokenizer.json", folder / "stub.txt", len(os.sched_getaffinity(0))
    stub.write_text("a\nb\n")

    def our_seconds(name: str, **flags: object) -> float:
        started = time.perf_counter()
        if cli.run([name, *command("", **flags, log_level="ERROR")[2:]]):
            sys.exit(1)
        return time.perf_counter() - started

    def peer_seconds(batch_size: int) -> float:
        peer = Tokenizer.from_file(str(vocabulary))
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        started, lines = time.perf_counter(), list(filter(None, corpus.read_text().split("\n")))
        for start in range(0, len(lines), batch_size):
            _ = [one.ids for one in peer.encode_batch_fast(lines[start : start + batch_size], add_special_tokens=False)]
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        return time.perf_counter() - started

    our_seconds("build_vocab", corpus_path=corpus, delimiter="bpe", output_path=vocabulary)
    flags = {
        "vocab_path": vocabulary,
        "dataset_path": folder / "bpe.pt",
        "data_processor": "lm",
        "processes_num": cores,
    }
    our_seconds("preprocess", corpus_path=stub, **flags)  # Imports.
    turns = []
    for _ in range(rounds):
        start_up, whole = (our_seconds("preprocess", corpus_path=path, **flags) for path in (stub, corpus))
        turns.append((whole - start_up, peer_seconds(1000), peer_seconds(100_000)))
    ours, *peers = (corpus.stat().st_size / 1e6 / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    return {"corpus": corpus.name, "cores": cores, "ours": ours, "tokenizers": max(peers), "ratio": ours / max(peers)}


def measure_scale(corpus: Path, vocabulary: Path, folder: Path, megabytes: int) -> Row:
    large, dataset, text = folder / "large.txt", folder / "large.pt", corpus.read_bytes() + b"\n\n"
    with large.open("wb") as file:
        for start in range(0, megabytes * 10**6, len(text)):
            file.write(text[: megabytes * 10**6 - start].rpartition(b"\n")[0] + b"\n")
    files = {"corpus_path": large, "vocab_path": vocabulary, "dataset_path": dataset}
    deduplicated = watch(command("preprocess.py", **files, processes_num=2, deduplicate=True))
    written = watch(command("preprocess.py", **files, processes_num=2))
    flags = {"dataset_path": dataset, "config_path": "bert/tiny", "output_model_path": folder / "out", "total_steps": 1}
    trained = watch(command("pretrain.py", **flags))
    return {
        "megabytes": megabytes,
        "preprocess_seconds": written["seconds"],
        "preprocess_heap_mib": max(written["heaps"]),
        "deduplicating_heap_mib": max(deduplicated["heaps"]),
        "one_step_seconds": trained["seconds"],
        "pretrain_heap_mib": max(trained["heaps"]),
    }


def write_records(corpus: Path, folder: Path, megabytes: int | None = None) -> dict[str, Path]:
    """Write the corpus's documents as JSON Lines and as Parquet, repeated up to `megabytes` in one row group."""
    texts = [text for text in corpus.read_text().split("\n\n") if text.strip()]
    if megabytes:
        texts = list(islice(cycle(texts), max(1, len(texts) * megabytes * 10**6 // corpus.stat().st_size)))
    paths = {"json_lines": folder / "records.jsonl", "parquet": folder / "records.parquet"}
    with paths["json_lines"].open("w") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    # A dictionary would store each repeated text once. Pages end only between batches, so these are kept small.
    parquet.write_table(pyarrow.table({"text": texts}), paths["parquet"], use_dictionary=False, write_batch_size=16)
    return paths


def measure_formats(corpus: Path, vocabulary: Path, folder: Path, rounds: int) -> Row:
    def seconds(path: Path) -> float:
        flags = {"corpus_path": path, "vocab_path": vocabulary, "dataset_path": folder / "records.pt"}
        started = time.process_time()
        if cli.run(["preprocess", *command("", **flags, log_level="ERROR")[2:]]):
            sys.exit(1)
        return time.process_time() - started

    (stub := folder / "stub.txt").write_text("a\nb\n\nc\nd\n")
    paths = write_records(corpus, folder)
    seconds(paths["parquet"])  # Imports.
    turns = [[seconds(path) - seconds(stub) for path in paths.values()] for _ in range(rounds)]
    lines, columns = (corpus.stat().st_size / 1e6 / statistics.median(own) for own in zip(*turns, strict=True))
    return {"corpus": corpus.name, "json_lines": lines, "parquet": columns, "ratio": columns / lines}


def measure_format_heaps(corpus: Path, vocabulary: Path, folder: Path, megabytes: int) -> Row:
    flags = {"vocab_path": vocabulary, "dataset_path": folder / "large.pt", "processes_num": 2}
    heaps = {
        f"{name}_heap_mib": max(watch(command("preprocess.py", corpus_path=path, **flags))["heaps"])
        for name, path in write_records(corpus, folder, megabytes).items()
    }
    return {"megabytes": megabytes, **heaps}


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--text", nargs=2, action="append", type=existing_file, metavar=("CORPUS", "VOCABULARY"))
    parser.add_argument("--megabytes", nargs="+", type=int, default=[20, 200])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.text or ENGLISH[0].exists()):
        parser.error("name a corpus of documents and its vocabulary with --text")
    texts = arguments.text or [ENGLISH, CHINESE]
    with tempfile.TemporaryDirectory() as folder:
        rates = [measure_rate(*text, Path(folder), arguments.rounds) for text in texts]
        bpe = [measure_bpe(corpus, Path(folder), arguments.rounds) for corpus, _ in texts]
        scale = [measure_scale(*texts[0], Path(folder), megabytes) for megabytes in arguments.megabytes]
        formats = [measure_formats(*text, Path(folder), arguments.rounds) for text in texts]
        heaps = [measure_format_heaps(*texts[0], Path(folder), megabytes) for megabytes in arguments.megabytes]
    tables = {"rates": rates, "byte_level_bpe": bpe, "scale": scale, "formats": formats, "format_heaps": heaps}
    report(tables, {}, arguments.json)


if __name__ == "__main__":
    main()
