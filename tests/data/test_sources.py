"""Rows in memory go wherever a file's rows go."""

import json
import pickle

from tencentpretrain.data.source import Records
from tencentpretrain.tasks.base import Task
from tencentpretrain.workflows import preprocess
from tests.support import table

ROWS = [dict(zip(("label", "text_a"), line.split("\t"), strict=True)) for line in table(12).splitlines()[1:]]


def in_memory(rows):
    """As a spawned rank would get them."""
    return pickle.loads(pickle.dumps(Records("rows", rows)))


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_corpus_in_memory_gives_the_dataset_of_its_file(space, monkeypatch):
    space.vocabulary()
    rows = [{"text": row["text_a"]} for row in ROWS]
    corpus = space.write("corpus.jsonl", json_lines(rows))
    line = "preprocess --data_processor lm --vocab_path vocab.txt --corpus_path corpus.jsonl --dataset_path"
    space.run(f"{line} file.pt")
    corpus.unlink()
    open_corpus = preprocess.open_corpus
    monkeypatch.setattr(preprocess, "open_corpus", lambda *given: open_corpus(*given, source=in_memory(rows)))
    space.run(f"{line} memory.pt")
    assert (space.folder / "memory.pt").read_bytes() == (space.folder / "file.pt").read_bytes()
    rows[2] = {"text": None}
    assert "rows:3: the key 'text' is neither text nor a number" in space.error(f"{line} bad.pt")


def test_a_table_in_memory_trains_the_weights_of_its_file(space, monkeypatch):
    space.vocabulary()
    space.config()
    train = space.write("train.jsonl", json_lines(ROWS))
    line = "finetune classifier --config_path config.json --vocab_path vocab.txt --epochs_num 1"
    line += " --train_path train.jsonl --dev_path train.jsonl --output_model_path"
    space.run(f"{line} file")
    train.write_text("")
    rows, read = list(ROWS), Task.table
    monkeypatch.setattr(Task, "table", lambda task, _, split: read(task, in_memory(rows), split))
    space.run(f"{line} memory")
    expected = space.weights("file")
    assert all(weight.equal(expected[name]) for name, weight in space.weights("memory").items())
    rows[2] = {"label": "0"}
    assert "rows:3: the key 'text_a' is missing" in space.error(f"{line} bad")
