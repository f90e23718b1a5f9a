"""A flipped bit in any binary file that we wrote is refused in one line, or changes nothing."""

import os
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.state import read_state
from tencentpretrain.checkpoint.torch_file import read_tensors, write_safetensors, write_torch_file
from tencentpretrain.data.store import Dataset
from tencentpretrain.errors import InputError
from tencentpretrain.retrieval.approximate import build_faiss
from tencentpretrain.retrieval.index import Index, IndexWriter, Passage
from tencentpretrain.retrieval.terms import Terms
from tests.support import Workspace, table

TUNING = "--pretrained_model_path out-1 --train_path table.tsv --dev_path table.tsv"
SEARCH = "search --load_model_path out-1 --index_path index --query red --top_k 70"
EVALUATE = "evaluate --load_model_path tuned --test_path table.tsv"
TENSORS = {"ones": torch.ones(2, 3), "zeros": torch.zeros(4), "none": torch.ones(0), "half": torch.ones(()).bfloat16()}


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.float().numpy().tobytes()
    if isinstance(value, dict):
        return {key: comparable(part) for key, part in value.items()}
    return [comparable(part) for part in value] if isinstance(value, list | tuple) else value


def count_refusals(path, read, flips, named=None):
    """Flips each (byte, bit) in turn. What is not refused must read as the whole file does."""
    whole, expected, refusals = Path(path).read_bytes(), comparable(read()), 0
    with Path(path).open("r+b") as file:
        for at, bit in flips:
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << bit]), at)
            try:
                assert comparable(read()) == expected, (at, bit)
            except InputError as error:
                assert (named or Path(path).name) in str(error) and "\n" not in str(error)
                refusals += 1
            os.pwrite(file.fileno(), whole[at : at + 1], at)
    return refusals


def some_flips(path, count=45):
    """Anywhere, and as many again in the headers at either end."""
    rng, size = random.Random(0), Path(path).stat().st_size
    spans = [range(size), range(size), range(200), range(max(0, size - 2000), size)]
    return [(rng.choice(spans[number % 4]), rng.randrange(8)) for number in range(count)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("damage"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        space.dataset("mlm")
        space.config_for("mlm", layers_num=1)
        pretrain = "pretrain --config_path config.json --total_steps 1 --batch_size 2"
        space.run(f"{pretrain} --output_model_path out")
        space.run(f"{pretrain} --output_model_path adapter --pretrained_model_path out-1 --use_lora")
        space.run("convert_model_into_blocks --input_model_path out-1 --output_model_path shards --block_size 0")
        space.run("convert_to_huggingface --input_model_path out-1 --output_model_path exported")
        space.write("table.tsv", table(4))
        space.write("passages.tsv", table(70).replace("label\ttext_a", "title\ttext"))
        space.run(f"finetune classifier {TUNING} --epochs_num 1 --use_lora --output_model_path tuned")
        space.run("build_index --load_model_path out-1 --evidence_path passages.tsv --index_path index --faiss")
        yield space


@pytest.mark.parametrize(("name", "write"), [("a.bin", write_torch_file), ("a.safetensors", write_safetensors)])
def test_a_flip_in_any_byte_of_a_small_file(tmp_path, name, write):
    write(path := tmp_path / name, TENSORS)
    rng = random.Random(0)
    flips = [(at, rng.randrange(8)) for at in range(path.stat().st_size)]
    assert count_refusals(path, lambda: dict(read_tensors(path)), flips) > len(flips) / 3


@pytest.mark.parametrize(
    "name", ["out-1", "adapter-1", "shards/tencentpretrain_model-0.bin", "exported/model.safetensors"]
)
def test_a_flip_in_a_checkpoint(run, name):
    path = run.folder / name
    assert count_refusals(path, lambda: vars(read_checkpoint(run.folder / name.split("/")[0])), some_flips(path, 24))


def test_a_flip_in_the_list_of_shards(run):
    (path,) = (run.folder / "shards").glob("*.json")
    # One bit turns the number of a shard into that of its neighbour.
    numbers = [(found.start(), 0) for found in re.finditer(rb"\d\.bin", path.read_bytes())]
    flips = [*numbers[:6], *some_flips(path, 16)]
    assert count_refusals(path, lambda: vars(read_checkpoint(path.parent)), flips, named="shards") >= 6


@pytest.mark.parametrize("part", ["state", "weights", "optimizer"])
@pytest.mark.parametrize("name", ["out", "tuned"])
def test_a_flip_in_a_state(run, name, part):
    def read():
        state = read_state(path.parent)
        state.check_files()
        return vars(state)

    (path,) = run.folder.glob(f"{name}.state/{part}*.pt")
    assert count_refusals(path, read, some_flips(path, 24))


def test_a_flip_in_a_dataset(run):
    def read():
        dataset = Dataset(path)
        columns = dataset.tokens, dataset.items, dataset.examples, dataset.documents
        return dataset.about, [column.read(0, len(column)).tolist() for column in columns]

    path = run.folder / "dataset.pt"
    assert count_refusals(path, read, some_flips(path, 400)) > 350


def test_a_flip_in_an_index(tmp_path):
    def read():
        index = Index(str(path))
        words = index.bm25("title text").scores.tolist(), index.document_ids(), index.document_paths()
        return (
            index.about,
            index.vectors(0, 70),
            [index.passage(row) for row in range(70)],
            index.faiss_bytes.tobytes(),
            *words,
        )

    path, vectors = tmp_path / "index", np.random.default_rng(0).random((70, 8))
    with IndexWriter(tmp_path) as writer, path.open("wb") as file:
        for row in range(70):
            writer.add_document([Passage(str(row), "title", "text", 0, 4)], 0)
        writer.vectors.write(vectors)
        writer.faiss.write(build_faiss(vectors, None))
        writer.write(file, {"seq_length": 8}, Terms("none", ()))
    assert count_refusals(path, read, some_flips(path, 300)) > 250


def printed(space, line):
    result = space.attempt(line)
    if result.code == 2:
        raise InputError(result.log.splitlines()[-1])
    assert result.code == 0, result.log
    return result.out


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("index", SEARCH),
        ("index", f"{SEARCH} --faiss"),
        ("tuned", EVALUATE),
        ("out-1", EVALUATE),
        ("dataset.pt", "evaluate --load_model_path out-1 --dataset_path dataset.pt"),
    ],
    ids=["exact search", "approximate search", "adapter", "base", "dataset"],
)
def test_a_command_prints_the_same_or_refuses(run, name, line):
    assert printed(run, line)
    assert count_refusals(run.folder / name, lambda: printed(run, line), some_flips(name, 12))


def test_a_flip_in_features_shows_in_their_checksum(run):
    """No command reads them back, so the check is the zip's own."""
    run.run("extract_features --load_model_path out-1 --test_path table.tsv --prediction_path features")
    damaged = bytearray((run.folder / "features").read_bytes())
    damaged[damaged.index(run.weights("features").numpy().tobytes())] ^= 1
    assert zipfile.ZipFile(run.folder / "features").testzip() is None
    assert zipfile.ZipFile(run.write("features", bytes(damaged))).testzip()


@pytest.mark.parametrize("score", ["8.5", '"0.5"', "null"])
def test_a_grid_refuses_a_damaged_score(run, score):
    run.write("grid.grid.json", f'{{"--batch_size 2": {score}}}')
    assert "grid.grid.json" in run.error(f"finetune classifier_grid {TUNING} --output_model_path grid --resume")


def test_a_command_refuses_a_damaged_checkpoint(run):
    damaged = bytearray((run.folder / "out-1").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    run.write("damaged", bytes(damaged))
    line = "pretrain --pretrained_model_path damaged --output_model_path next --total_steps 1"
    assert "damaged: cannot be read as a checkpoint" in (error := run.error(line)) and "checksum" in error


def test_files_without_checksums_and_repacked_ones_load(tmp_path):
    torch.save(TENSORS, tmp_path / "old", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(TENSORS, tmp_path / "unsummed")
    finally:
        torch.serialization.set_crc32_options(True)
    save_file(TENSORS, tmp_path / "theirs.safetensors")
    write_torch_file(tmp_path / "ours", TENSORS)
    with zipfile.ZipFile(tmp_path / "ours") as ours, zipfile.ZipFile(tmp_path / "packed", "w") as packed:
        for name in ours.namelist():
            packed.writestr(name, ours.read(name), zipfile.ZIP_DEFLATED)
    for name in ("old", "unsummed", "theirs.safetensors", "packed"):
        assert comparable(read_tensors(tmp_path / name)) == comparable(TENSORS)


def test_the_same_tensors_give_the_same_safetensors(tmp_path):
    for number in range(12):
        write_safetensors(tmp_path / str(number), TENSORS)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
