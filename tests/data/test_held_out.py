"""Which documents --split holds out."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.data.held_out import spread_splits
from tencentpretrain.data.store import Dataset, DatasetWriter
from tests.support import TOPICS, plan_for, table

TRAIN = "pretrain --config_path config.json --batch_size 4 --learning_rate 1e-3 --total_steps 4 --split 8,2"


def contents(dataset):
    examples = (dataset.examples_of(range(at, at + 1)) for at in range(dataset.documents_num))
    return [[[item.tolist() for item in dataset.example(at)] for at in own] for own in examples]


DOCUMENTS = st.lists(st.lists(st.lists(st.lists(st.integers(0, 999), max_size=3), min_size=1, max_size=2), max_size=3))


@given(DOCUMENTS.filter(any), st.data())
def test_the_splits_hold_every_document_once_and_whole(tmp_path_factory, documents, data):
    documents = [[[[number]], *examples] for number, examples in enumerate(documents)]
    path = tmp_path_factory.mktemp("store") / "dataset"
    with DatasetWriter(path.parent) as writer, path.open("wb") as file:
        offsets = writer.new_column([0])
        for examples in documents:
            for example in examples:
                writer.add_example(example)
            offsets.extend([writer.examples_num])
        writer.write(file, offsets, {})
    valid = data.draw(st.integers(1, len(documents)))
    test = data.draw(st.integers(0, len(documents) - valid))
    train = data.draw(st.integers(0, len(documents) - valid - test))
    spread = spread_splits(Dataset(path), train, valid, test)
    served = contents(spread)
    assert sorted(served) == documents
    assert served[train + valid + test :] == documents[train + valid + test :]  # A folder's own val/.
    tokens = [token for examples in served for example in examples for item in example for token in item]
    assert spread.tokens.read(0, len(spread.tokens)).tolist() == tokens


@pytest.mark.parametrize("flags", ["", "--full_sentences"])
def test_every_input_file_gives_its_share(space, flags):
    space.vocabulary()
    space.config_for("lm")
    sizes = dict(zip(TOPICS[0], (1000, 200, 3000, 400, 400), strict=False))
    for word, size in sizes.items():
        space.write(f"parts/{word}.jsonl", f"{json.dumps({'text': word})}\n" * size)
    space.run(f"preprocess --corpus_path parts --vocab_path vocab.txt --data_processor lm --seq_length 8 {flags}")
    plan = plan_for("--config_path config.json --split 80,10,10")
    for split, share in (("train", 0.8), ("valid", 0.1), ("test", 0.1)):
        loader = plan.loaders[split]
        ids = (number for at in range(len(loader)) for number in loader.example(at, None).labels["lm"].values)
        words = Counter(plan.recipe.tokenizer.tokens[number] for number in ids)
        assert {word: words[word] for word in sizes} == pytest.approx(
            {word: share * size for word, size in sizes.items()}, abs=6
        )


def test_labels_that_take_turns_are_all_held_out(space):
    space.vocabulary()
    space.config_for("cls")
    space.write("table.tsv", table(500))
    space.run("preprocess --corpus_path table.tsv --vocab_path vocab.txt --data_processor cls")
    loader = plan_for("--config_path config.json --split 9,1").loaders["valid"]
    assert 15 < sum(loader.example(at, None).labels["cls"].values[0] for at in range(50)) < 35


def test_the_seed_does_not_choose_them_and_last_takes_the_last(space):
    whole = contents(Dataset(space.dataset("bert")))
    space.config()
    one, other, last = (
        contents(plan_for(f"--config_path config.json --split 9,1 {flags}").loaders["valid"].dataset)[54:]
        for flags in ("", "--seed 1", "--hold_out last")
    )
    assert one == other != last == whole[54:]
    assert [whole.index(document) for document in one] == [1, 19, 25, 34, 43, 56]  # Saved runs depend on these.


def test_a_run_from_before_the_flag_keeps_its_split(space):
    space.dataset("lm")
    space.config_for("lm")
    space.run(f"{TRAIN} --hold_out last --output_model_path whole")
    space.run(f"{TRAIN} --hold_out last --output_model_path old --stop_at_step 2")
    state = space.weights("old.state/state.pt")
    del state["settings"]["hold_out"], state["identity"]["hold_out"], state["order"]
    torch.save(state, "old.state/state.pt")
    resume = f"{TRAIN} --output_model_path old --resume"
    assert "another hold_out: was last" in space.error(f"{resume} --hold_out spread")
    space.run(f"{resume} --stop_at_step 3")
    space.run(resume)
    space.assert_same_weights("whole-4", "old-4")
