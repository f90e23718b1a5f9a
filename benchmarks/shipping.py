"""From all-MiniLM-L6-v2 to a served classifier.

`trainer`: BANKING77 with our default flags, beside transformers' Trainer at each of --rates. Both run three epochs at
batch 32 in fp32. We hold a tenth of the rows out, so speed is compared in rows per second of the training steps.
`long_tail`: the same set, in which class number n keeps 40 / (1 + n / 8) rows.
`int8`: onnxruntime on SST-2's dev set, in fp32 and in int8, beside our own prediction.
"""

import csv
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import DATA, ROOT, Row, new_parser, report

sys.path.insert(0, str(ROOT))
os.environ.setdefault("TQDM_DISABLE", "1")

import transformers

import tencentpretrain
from tencentpretrain import cli

MODEL, SENTIMENT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
BATCH, EPOCHS = 32, 3


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, dialect="excel-tab" if path.suffix == ".tsv" else "excel"))


def tune(rows: list[dict[str, str]], folder: Path, **flags: object) -> Row:
    files = {"train_path": rows, "test_path": DATA / "banking77/test.csv", "output_model_path": folder / "model"}
    quiet = {"overwrite": True, "log_level": "ERROR", "precision": "fp32"}
    return tencentpretrain.finetune(pretrained_model_path=f"hf:{MODEL}", **files, **quiet, **flags)[-1]


def beside_trainer(folder: Path, rates: list[float]) -> Iterator[Row]:
    train, test = (read(DATA / f"banking77/{split}.csv") for split in ("train", "test"))
    last = tune(train, folder)
    speed = 0.9 * len(train) * EPOCHS / last["seconds"]
    yield {"side": "ours", "accuracy": 100 * last["acc"], "rows_per_second": speed}
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(MODEL), sorted({row["category"] for row in train})
    train_set, test_set = (
        [
            {**tokenizer(row["text"], truncation=True, max_length=128), "labels": labels.index(row["category"])}
            for row in rows
        ]
        for rows in (train, test)
    )
    for rate in rates:
        transformers.set_seed(7)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(labels))
        silent = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
        schedule = {"num_train_epochs": EPOCHS, "learning_rate": rate, "warmup_steps": 0.1, "weight_decay": 0.01}
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, dataloader_pin_memory=False, **schedule, **silent
        )
        trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), train_set)
        trainer.remove_callback(transformers.PrinterCallback)
        speed = trainer.train().metrics["train_samples_per_second"]
        logits, gold, _ = trainer.predict(test_set)
        yield {
            "side": f"Trainer at {rate:g}",
            "accuracy": 100 * np.mean(logits.argmax(1) == gold),
            "rows_per_second": speed,
        }


def long_tail(folder: Path) -> Iterator[Row]:
    rows, seen, kept = read(DATA / "banking77/train.csv"), Counter(), []
    labels = sorted({row["category"] for row in rows})
    for row in rows:
        seen[row["category"]] += 1
        if seen[row["category"]] <= 40 / (1 + labels.index(row["category"]) / 8):
            kept.append(row)
    for flags in ({}, {"class_weights": "balanced", "best_metric": "f1"}):
        last = tune(kept, folder, **flags)
        yield {"rows": len(kept), "flags": " ".join(flags), "accuracy": 100 * last["acc"], "macro_f1": 100 * last["f1"]}


def served(folder: Path) -> Iterator[Row]:
    import onnxruntime

    rows = sorted(read(DATA / "sst2/dev.tsv"), key=lambda row: len(row["text_a"]))
    texts, gold = [row["text_a"] for row in rows], np.array([int(row["label"]) for row in rows])

    def row(side: str, logits: np.ndarray, started: float, megabytes: float | None) -> Row:
        speed = len(texts) / (time.perf_counter() - started)
        return {
            "side": side,
            "accuracy": 100 * np.mean(logits.argmax(1) == gold),
            "texts_per_second": speed,
            "mb": megabytes,
        }

    ours = tencentpretrain.load(f"hf:{SENTIMENT}", precision="fp32", batch_size=BATCH)
    ours.predict(texts[:BATCH])
    started = time.perf_counter()
    yield row("ours", np.array([list(one.values()) for one in ours.predict(texts, scores=True)]), started, None)
    for side, flags in (("onnxruntime", []), ("onnxruntime, int8", ["--int8"])):
        paths = ["--input_model_path", f"hf:{SENTIMENT}", "--output_model_path", str(folder / "served")]
        assert cli.run(["convert_to_onnx", *paths, "--overwrite", *flags]) == 0
        session = onnxruntime.InferenceSession(graph := folder / "served/model.onnx")
        tokenizer, started, logits = transformers.AutoTokenizer.from_pretrained(graph.parent), time.perf_counter(), []
        for start in range(0, len(texts), BATCH):
            inputs = tokenizer(texts[start : start + BATCH], padding=True, return_tensors="np")
            logits += session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})
        yield row(side, np.concatenate(logits), started, graph.stat().st_size / 1e6)


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parts = ["trainer", "long_tail", "int8"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rates", nargs="+", type=float, default=[5e-5, 1e-4, 3e-4])
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tables = dict(
            zip(parts, (beside_trainer(folder, arguments.rates), long_tail(folder), served(folder)), strict=True)
        )
        report({part: list(tables[part]) for part in arguments.parts}, {}, arguments.json)


if __name__ == "__main__":
    main()
