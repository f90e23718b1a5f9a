"""Files that each released format version wrote must open in every later release. Never rewrite a fixture.

Version 1 is a run of `bert` on `support.documents(12)`, stopped at step 3 of 6, and a classifier tuned from it.
`passages.index` holds two passages, encoded by that run. `expected.json` has what that release computed from them.

Version 2 of the state is a run on the same dataset without dropout, stopped at step 3 of 6 by two ranks under FSDP.
Its `expected.json` has the losses of one unbroken process.
"""

import json
import shutil

import pytest

from tests.support import ROOT, table


@pytest.fixture
def expected(space):
    shutil.copytree(ROOT / "tests/formats/1", space.folder, dirs_exist_ok=True)
    return json.loads((space.folder / "expected.json").read_text())


def test_version_1_dataset_and_checkpoint(space, expected):
    scores = json.loads(space.run("evaluate --load_model_path run-3 --dataset_path examples.pt").out)
    assert scores == pytest.approx(expected["scores"] | {"seq_length": 16}, rel=1e-4)


def test_version_1_state(space, expected):
    space.run("pretrain --output_model_path run --resume")
    assert [row["loss"] for row in space.metrics("run")] == pytest.approx(expected["losses"], rel=1e-4)


def test_version_2_state(space, expected):
    shutil.rmtree(space.folder / "run.state")
    shutil.copytree(ROOT / "tests/formats/2", space.folder, dirs_exist_ok=True)
    space.run("pretrain --output_model_path run --resume --batch_size 4")
    losses = json.loads((space.folder / "expected.json").read_text())["losses"]
    assert [row["loss"] for row in space.metrics("run")] == pytest.approx(losses, rel=1e-4)


def test_version_1_classifier(space, expected):
    space.write("table.tsv", table(4))
    space.run("infer classifier --load_model_path classifier --test_path table.tsv --prediction_path p --output_logits")
    rows = [line.split() for line in (space.folder / "p").read_text().splitlines()[1:]]
    assert [row[0] for row in rows] == expected["labels"]
    assert [float(row[1]) for row in rows] == pytest.approx(expected["logits"], abs=1e-4)


def test_version_1_index(space, expected):
    found = space.run(
        "search --load_model_path run-3 --index_path passages.index --query 'red green' --seq_length 16"
    ).out
    hits = [
        (hit["id"], hit["text"], pytest.approx(hit["score"], abs=1e-3)) for hit in map(json.loads, found.splitlines())
    ]
    assert hits == list(map(tuple, json.loads((space.folder / "passages.json").read_text())))


def test_version_1_plan(space):
    """It is a plan of `train` on `support.documents(300)`, whose run had not saved yet."""
    shutil.copytree(ROOT / "tests/formats/plan-1", space.folder, dirs_exist_ok=True)
    space.run("train --output_model_path run --resume")
    last = space.metrics("run", "valid")[-1]
    assert (last["step"], last["bpb"]) == (6, pytest.approx(1.09677, rel=1e-3))


def test_version_1_index_gets_bm25_and_more_documents(space, expected):
    search = "search --index_path passages.index --load_model_path run-3 --seq_length 16 --query 'red green'"
    before = {mode: space.run(f"{search} --mode {mode}").out for mode in ("dense", "bm25")}
    assert "red" in json.loads(before["bm25"].splitlines()[0])["text"]
    space.write("new.txt", "hen cow")
    space.run("build_index --append --index_path passages.index --load_model_path run-3 --corpus_path new.txt")
    after = [hit for hit in map(json.loads, space.run(search).out.splitlines()) if hit["id"] != "new.txt"]
    assert [hit["score"] for hit in after] == pytest.approx(
        [json.loads(line)["score"] for line in before["dense"].splitlines()]
    )
    assert "new.txt" in space.run(f"{search} --mode bm25 --query hen").out


def test_version_2_index(space, expected):
    """It holds two files in several passages, encoded by version 1's run."""
    shutil.copytree(ROOT / "tests/formats/2", space.folder, dirs_exist_ok=True)
    found = space.run("search --index_path documents.index --mode hybrid --query 'red greens'").out
    hits = json.loads((space.folder / "documents.json").read_text())
    assert list(map(json.loads, found.splitlines())) == [
        hit | {"score": pytest.approx(hit["score"], abs=2e-2)} for hit in hits
    ]
