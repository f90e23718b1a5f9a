"""A dataset or an index that is written to during a run ends it with one line."""

import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.megatron import MAGIC
from tencentpretrain.errors import InputError
from tencentpretrain.retrieval.index import Index, IndexWriter, Passage
from tencentpretrain.retrieval.terms import Terms

PRETRAIN = "pretrain --config_path config.json --vocab_path vocab.txt --output_model_path out --total_steps 6"


def write_dataset(space, kind):
    """Returns the file that holds the tokens."""
    space.config_for("lm", layers_num=1)
    space.vocabulary()
    if kind == "ours":
        path = space.dataset("lm")
    elif kind == "original":
        path = space.write("dataset.pt", pickle.dumps((([2, 5, 6, 7, 3], 0), [5])) * 50)
    else:
        header = struct.pack("<9sQBQQ", MAGIC, 1, 8, 50, 51)
        parts = np.full(50, 80, "<i4"), 160 * np.arange(50, dtype="<i8"), np.arange(51, dtype="<i8")
        space.write("dataset.idx", header + b"".join(part.tobytes() for part in parts))
        path = space.write("dataset.bin", np.full(4000, 6, "<u2").tobytes())
    os.utime(path, (1, 1))
    return path


def truncate(path):
    os.truncate(path, 0)


def overwrite(path):
    """The size and the header stay, and the ids stay valid."""
    content = path.read_bytes()
    with path.open("r+b") as file:
        file.write(content[:-800] + content[-800:].replace(b"\x06", b"\x07"))


def replace(path):
    Path("other").write_bytes(b"other")
    Path("other").replace(path)


def at_the_third_batch(monkeypatch, action):
    batch, calls = DataLoader.batch, []

    def hooked(*arguments):
        calls.append(None)
        if len(calls) == 3:
            action()
        return batch(*arguments)

    monkeypatch.setattr(DataLoader, "batch", hooked)


@pytest.mark.parametrize("change", [truncate, overwrite])
@pytest.mark.parametrize("kind", ["ours", "original", "megatron"])
def test_a_dataset_that_changes_ends_the_run(space, monkeypatch, kind, change):
    path = write_dataset(space, kind)
    at_the_third_batch(monkeypatch, lambda: change(path))
    assert f"{path.name}: changed while" in space.error(f"{PRETRAIN} --dataset_path {path.name} --batch_size 2")


def test_a_loader_worker_reports_the_change(space, monkeypatch):
    path = write_dataset(space, "ours")
    at_the_third_batch(monkeypatch, lambda: truncate(path))
    assert space.error(f"{PRETRAIN} --batch_size 2 --loader_workers 1").startswith("error: dataset.pt: changed while")


@pytest.mark.parametrize(("kind", "change"), [("ours", Path.touch), ("original", Path.touch), ("megatron", replace)])
def test_touching_or_replacing_a_dataset_does_no_harm(space, monkeypatch, kind, change):
    path = write_dataset(space, kind)
    line = f"{PRETRAIN} --dataset_path {path.name} --batch_size 2"
    space.run(f"{line} --output_model_path calm")
    at_the_third_batch(monkeypatch, lambda: change(path))
    space.run(line)
    space.assert_same_weights("calm-6", "out-6")


@pytest.mark.parametrize("change", [truncate, overwrite])
def test_an_index_that_changes_is_refused(tmp_path, change):
    with IndexWriter(tmp_path) as writer, (path := tmp_path / "index").open("wb") as file:
        writer.add_document([Passage("0", "title", "text", 0, 4)], 0)
        writer.vectors.write(np.frombuffer(b"\x06" * 1000, "<f2"))
        writer.write(file, {}, Terms("none", ()))
    os.utime(path, (1, 1))
    index = Index(str(path))
    assert index.vectors(0, 1).shape == (1, 500)
    change(path)
    with pytest.raises(InputError, match="index: changed while"):
        index.vectors(0, 1)
