"""Fine-tuning all-MiniLM-L6-v2: ours beside transformers' Trainer, with the same settings.

Both run in fp32 on one device, with 10% warm-up, linear decay, weight decay 0.01 and no clipping.
The peer pads each batch to its longest row. Both sides' last models are scored on the dev set by the code here.
"""

import csv
import functools
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import DATA, ROOT, Row, new_parser, report

sys.path.insert(0, str(ROOT))
os.environ.setdefault("TQDM_DISABLE", "1")

import transformers

import tencentpretrain
from tencentpretrain.checkpoint.state import read_state
from tencentpretrain.tasks.cmrc import word_f1

BATCH, PREDICTION_BATCH, LONGEST_ANSWER = 32, 64, 64
Predict = Callable[[list[dict[str, Any]]], list[Any]]


class Set(NamedTuple):
    task: str
    metric: str
    epochs: int
    rate: float
    seq_length: int = 128


SETS = {
    "sst2": Set("classifier", "accuracy", 1, 5e-5),
    "stsb": Set("regression", "Spearman", 3, 5e-5),
    "wnut17": Set("ner", "entity F1", 5, 1e-4),
    "squad": Set("cmrc", "word F1", 3, 1e-4, 384),
}


def path_of(name: str, split: str) -> Path:
    return DATA / name / f"{split}.{'json' if name == 'squad' else 'tsv'}"


def read(name: str, split: str) -> list[dict[str, Any]]:
    with path_of(name, split).open(encoding="utf-8") as file:
        if name != "squad":
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
    return [
        {"question": one["question"], "context": own["context"], "label": one["answers"]}
        for own in paragraphs
        for one in own["qas"]
    ]


def score(name: str, rows: list[dict[str, Any]], predictions: list[Any]) -> float:
    gold = [row["label"] for row in rows]
    if name == "stsb":
        from scipy.stats import spearmanr

        return spearmanr(predictions, list(map(float, gold)))[0]
    if name == "wnut17":
        from seqeval.metrics import f1_score

        return f1_score([tags.split(" ") for tags in gold], predictions)
    if name == "squad":
        return np.mean(
            [max(word_f1(text, one["text"]) for one in own) for text, own in zip(predictions, gold, strict=True)]
        )
    return np.mean([str(one) == other for one, other in zip(predictions, gold, strict=True)])


def train_ours(name: str, model: str, seed: int, folder: Path) -> tuple[float, Predict]:
    own, common = SETS[name], {"precision": "fp32", "seq_length": SETS[name].seq_length}
    output = folder / "model"
    rows = tencentpretrain.finetune(
        own.task,
        pretrained_model_path=f"hf:{model}",
        train_path=path_of(name, "train"),
        dev_path=path_of(name, "dev"),
        output_model_path=output,
        epochs_num=own.epochs,
        learning_rate=own.rate,
        batch_size=BATCH,
        seed=seed,
        log_level="ERROR",
        **common,
    )
    last = torch.load(output)  # The best epoch would flatter us, so it gets the last one's weights.
    state = read_state(Path(f"{output}.state"))
    last.update({name: state.weights.read(first) for name, first in state.names.items()})
    torch.save(last, output)
    loaded = tencentpretrain.load(output, batch_size=PREDICTION_BATCH, **common)
    return rows[-1]["seconds"], lambda rows: loaded.predict(
        {key: row[key] for key in row.keys() - {"label"}} for row in rows
    )


def train_peer(name: str, model: str, seed: int, folder: Path) -> tuple[float, Predict]:
    own, tokenizer, train = SETS[name], transformers.AutoTokenizer.from_pretrained(model), read(name, "train")
    encode = functools.partial(tokenizer, max_length=own.seq_length, truncation=True)
    tags = sorted({tag for row in train for tag in row["label"].split(" ")}) if name == "wnut17" else []

    def features(row: dict[str, Any]) -> list[dict[str, Any]]:
        """What the model takes, and under `notes` what decoding needs."""
        if name == "wnut17":
            encoded, gold = encode(row["text_a"].split(" "), is_split_into_words=True), row["label"].split(" ")
            firsts = {word: at for at, word in reversed(list(enumerate(encoded.word_ids()))) if word is not None}
            labels = [
                tags.index(gold[word]) if firsts.get(word) == at else -100 for at, word in enumerate(encoded.word_ids())
            ]
            return [{**encoded, "labels": labels, "notes": [firsts.get(word) for word in range(len(gold))]}]
        if name != "squad":
            return [
                {**encode(row["text_a"], row.get("text_b")), "labels": (float if name == "stsb" else int)(row["label"])}
            ]
        options = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}
        answer, windows = row["label"][0], []
        for window in encode(row["question"], row["context"], **options).encodings:
            ends = [window.char_to_token(answer["answer_start"] + at, 1) for at in (0, len(answer["text"]) - 1)]
            spans = [
                span if text == 1 else None for span, text in zip(window.offsets, window.sequence_ids, strict=True)
            ]
            labels = dict(zip(("start_positions", "end_positions"), [0, 0] if None in ends else ends, strict=True))
            windows.append({"input_ids": window.ids, "token_type_ids": window.type_ids, **labels, "notes": spans})
        return windows

    def decode(row: dict[str, Any], windows: list[dict[str, Any]], outputs: list[Any]) -> Any:
        if name == "wnut17":
            return ["O" if at is None else tags[outputs[0][at].argmax()] for at in windows[0]["notes"]]
        if name != "squad":
            return outputs[0].item() if name == "stsb" else outputs[0].argmax()
        best = []
        for window, (starts, ends) in zip(windows, outputs, strict=True):
            inside = np.flatnonzero([span is not None for span in window["notes"]])
            gaps = inside - inside[:, None]
            sums = np.where((gaps >= 0) & (gaps < LONGEST_ANSWER), starts[inside, None] + ends[inside], -np.inf)
            first, last = inside[list(np.unravel_index(sums.argmax(), sums.shape))]
            best.append((sums.max(), row["context"][window["notes"][first][0] : window["notes"][last][1]]))
        return max(best)[1]

    def predict(rows: list[dict[str, Any]]) -> list[Any]:
        encoded = list(map(features, rows))
        logits = trainer.predict([window for windows in encoded for window in windows]).predictions
        outputs = iter(zip(*logits, strict=True) if name == "squad" else logits)
        return [
            decode(row, windows, [next(outputs) for _ in windows]) for row, windows in zip(rows, encoded, strict=True)
        ]

    transformers.set_seed(seed)
    head = {"wnut17": "TokenClassification", "squad": "QuestionAnswering"}.get(name, "SequenceClassification")
    peer = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        model, num_labels=len(tags) or 2 - (name == "stsb"), dtype=torch.float32
    )
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=own.epochs,
        learning_rate=own.rate,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=PREDICTION_BATCH,
        warmup_steps=0.1,
        weight_decay=0.01,
        max_grad_norm=0,
        seed=seed,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    collator = (transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding)(
        tokenizer
    )
    trainer = transformers.Trainer(peer, arguments, collator, [window for row in train for window in features(row)])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train().metrics["train_runtime"], predict


def measure(name: str, model: str, seeds: list[int]) -> Row:
    dev, results = read(name, "dev"), {}
    for side, train in (("peer", train_peer), ("ours", train_ours)):
        runs = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                seconds, predict = train(name, model, seed, Path(folder))
                predictions, started = predict(dev), time.perf_counter()  # The first pass warms up.
                predict(dev)
                runs.append((100 * score(name, dev, predictions), seconds, time.perf_counter() - started))
        results[side] = np.mean(runs, axis=0).tolist()
    (their_score, their_training, their_prediction), (our_score, our_training, our_prediction) = results.values()
    scores = {"set": name, "metric": SETS[name].metric, "peer": their_score, "ours": our_score}
    training = {
        "peer_seconds": their_training,
        "our_seconds": our_training,
        "training_ratio": their_training / our_training,
    }
    return scores | training | {"prediction_ratio": their_prediction / our_prediction}


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[7], help="the mean counts")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="its name or folder")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(logging.ERROR)
    rows = [measure(name, arguments.model, arguments.seeds) for name in arguments.sets]
    facts = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", "seeds": arguments.seeds}
    report({"results": rows}, facts | {name: version(name) for name in ("torch", "transformers")}, arguments.json)


if __name__ == "__main__":
    main()
