"""Tables as people have them: their own column names, no dev file, and predictions beside their ids."""

import csv
import json
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest

import tencentpretrain
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.tasks.base import Item
from tencentpretrain.workflows.holdout import hold_out
from tests import task_cases as cases
from tests.support import DATA, TOPICS, needs_shared, sentence

TUNE = "finetune classifier --config_path config.json --vocab_path vocab.txt --epochs_num 1 --train_path train.csv"
TUNE += " --output_model_path out"
PREDICT = "infer classifier --load_model_path out --test_path test.csv --prediction_path"


@pytest.fixture
def space(space):
    space.vocabulary()
    space.config(layers_num=1)
    return space


def write_csv(space, name, header, rows):
    with (space.folder / name).open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def read_csv(space, name, delimiter=","):
    with (space.folder / name).open(newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def tickets(count=20):
    rng = random.Random(0)
    return [(sentence(rng, row % 2), "ab"[row % 2], sentence(rng, 0), f"x{row % 3}") for row in range(count)]


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("Content,Category,note,other", ""),
        ("text_a,label,text,category", ""),  # Our own names leave no doubt.
        ("Message body,Queue,text_a,label", "--text_column message_body --label_column Queue"),
        ("text,label,content,other", "--text_column text"),
    ],
    ids=range(4),
)
def test_columns_are_found_and_remembered(space, header, flags):
    write_csv(space, "train.csv", "text_a,label", [row[:2] for row in tickets()])
    space.run(f"{TUNE} --output_model_path clean")
    space.run(f"{PREDICT} clean.tsv --output_logits --load_model_path clean --test_path train.csv")
    write_csv(space, "train.csv", header, tickets())
    log = space.run(f"{TUNE} {flags}").log
    assert (f"reading the column {header.split(',')[0]} as" in log) == (not header.startswith("text_a"))
    space.assert_same_weights("clean", "out")
    write_csv(space, "test.csv", "text_a", [row[:1] for row in tickets()])
    for name in ("train.csv", "test.csv"):
        space.run(f"{PREDICT} own.tsv --output_logits --test_path {name}")
        assert read_csv(space, "own.tsv") == read_csv(space, "clean.tsv")


@pytest.mark.parametrize(
    ("header", "flags", "message"),
    [
        ("text,label,content,id", "", "text and content could each be the text_a; it has: text, label, content, id; "),
        ("text,label,id,category", "--skip_bad_rows", "choose with --label_column"),
        ("body,label,id,other", "", "it has: body, label, id, other; name yours with --text_column"),
        ("text_a,label,id,other", "--text_b_column reply", "lacks the column 'reply'"),
    ],
    ids=range(4),
)
def test_doubt_lists_the_columns_and_names_the_flag(space, header, flags, message):
    write_csv(space, "train.csv", header, tickets())
    assert message in space.error(f"{TUNE} {flags}")


def test_a_row_that_holds_an_obvious_name_is_no_header(space):
    write_csv(space, "rows.csv", "body,type", [("red", "image"), ("cat", "text"), ("dog", "text")])
    with pytest.raises(tencentpretrain.errors.InputError, match=r"rows\.csv:1: lacks"):
        list(read_table("rows.csv", ["text_a"], [], Tally()))


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "flags"),
    [
        ("classifier_siamese", "text_a\ttext_b", "premise\thypothesis", ""),
        ("text2text", "label\ttext_a", "summary\tarticle", "--text_column article --label_column summary"),
        ("ner", "text_a\tlabel", "sentence\tlabels", ""),
        ("speech2text", "text\twav_path", "transcript\tpath", "--text_column transcript"),
    ],
    ids=range(4),
)
def test_other_tasks_take_other_names(space, name, ours, theirs, flags):
    command = f"{cases.prepare(space, name)} --epochs_num 1 --batch_size 64 --output_model_path"
    space.run(f"{command} clean")
    content = (space.folder / "data").read_text()
    assert ours in content
    space.write("data", content.replace(ours, theirs, 1))
    space.run(f"{command} out {flags}")
    space.assert_same_weights("clean", "out")


def test_questions_come_as_a_flat_table(space):
    rows = [(f"r{number}", word, " ".join(TOPICS[number % 2]), word) for number, word in enumerate(["red", "dog"] * 4)]
    write_csv(space, "train.csv", "ref,Q,Passage,A", rows)
    flags = "--text_column Q --text_b_column Passage"
    space.run(f"{TUNE.replace('classifier', 'cmrc')} {flags} --label_column A --dev_path train.csv")
    space.run(f"{PREDICT.replace('classifier', 'cmrc')} p.csv --test_path train.csv --keep_columns ref")
    predicted = read_csv(space, "p.csv")
    assert [row["ref"] for row in predicted] == [row[0] for row in rows]
    assert all(one["answer"] in row[2] for one, row in zip(predicted, rows, strict=True))


def test_corpora_and_passages_take_other_names(space):
    write_csv(space, "rows.csv", "en,id,de,other", tickets())
    space.write("pairs.json", json.dumps([{"source": row[0], "target": row[2]} for row in tickets()]))
    flags = "--corpus_path rows.csv --text_column en --text_b_column de"
    for command in (
        "preprocess --data_processor prefixlm --vocab_path vocab.txt --dataset_path",
        "build_vocab --delimiter space --output_path",
    ):
        space.run(f"{command} clean --corpus_path pairs.json")
        space.run(f"{command} own {flags}")
        assert (space.folder / "own").read_bytes() == (space.folder / "clean").read_bytes()
    log = space.run(f"preprocess --data_processor lm --vocab_path vocab.txt {flags}").log
    assert "--text_b_column is needless" in log
    space.run(f"{TUNE.replace('classifier', 'retriever')} {flags.replace('corpus', 'train')} --seq_length 32")
    space.run(
        "build_index --load_model_path out --evidence_path rows.csv --text_column de --index_path index --skip_bad_rows"
    )
    found = space.run("search --load_model_path out --index_path index --queries_path rows.csv --text_column en").out
    assert {json.loads(line)["query"] for line in found.splitlines()} == {row[0] for row in tickets()}
    assert {json.loads(line)["text"] for line in found.splitlines()} <= {row[2] for row in tickets()}


def test_a_held_out_tenth_is_stratified_and_keeps_copies_together():
    task = SimpleNamespace(family=lambda cells: cells["text"], classes=lambda cells: (cells["label"],))
    for seed in range(30):
        rng = random.Random(seed)
        sizes = [rng.choice([1, 2, 7, 30, 200]) for _ in range(12)] + [50]
        rows = [{"label": label, "text": (label, at)} for label, size in enumerate(sizes) for at in range(size)]
        items = [Item(row, [None]) for row in rows + rng.sample(rows, 5)]
        train, dev = ([item.cells for item in own] for own in hold_out(task, items, 0.1, seed).values())
        assert len(train) + len(dev) == len(items)
        assert {row["text"] for row in train}.isdisjoint(row["text"] for row in dev)
        assert len({row["label"] for row in train}) == len(sizes)
        held = Counter(row["label"] for row in dev)
        assert all(
            abs(held[label] - size / 10) < 2 for label, size in Counter(one.cells["label"] for one in items).items()
        )
        assert abs(len(dev) - len(items) / 10) < 3


@pytest.mark.parametrize("name", ["classifier_multi_label", "regression", "dbqa", "ner", "c3", "chid"])
def test_a_task_without_a_dev_table_is_scored_on_held_out_rows(space, name):
    command = re.sub(r"--dev_\w*path \S+", "", cases.prepare(space, name))
    log = space.run(f"{command} --epochs_num 1 --batch_size 64 --output_model_path out").log
    held, total = map(int, re.search(r"(\d+) of the (\d+) training rows are held out", log).groups())
    assert 0 < held < total / 5
    assert len(space.metrics("out", "dev")) == 1


def test_holding_out_can_be_turned_off_and_resumes(space):
    write_csv(space, "train.csv", "text,label,note,other", tickets(40))
    space.run(f"{TUNE} --dev_fraction 0 --output_model_path all")
    assert not space.metrics("all", "dev")
    space.run(f"{TUNE} --epochs_num 2 --output_model_path whole")
    space.run(f"{TUNE} --epochs_num 2 --stop_at_step 1")
    space.run("finetune classifier --output_model_path out --resume")
    space.assert_same_weights("whole", "out")


@needs_shared
def test_banking77_trains_and_predicts_as_it_is(space):
    folder, vocabulary = DATA / "banking77", DATA / "vocab/google_uncased_en_vocab.txt"
    flags = "--pooling mean --learning_rate 3e-3 --epochs_num 2 --batch_size 32 --seq_length 24 --dropout 0"
    space.run(f"{TUNE} --train_path {folder}/train.csv --vocab_path {vocabulary} {flags}")
    space.run(f"{PREDICT} p.csv --test_path {folder}/test.csv --keep_columns category")
    rows = read_csv(space, "p.csv")
    assert [row["category"] for row in rows] == [row["category"] for row in read_csv(space, folder / "test.csv")]
    assert sum(row["category"] == row["label"] for row in rows) > 5 * len(rows) / 77


def test_predictions_follow_the_suffix_and_keep_columns(space):
    parquet, calamine = map(pytest.importorskip, ("pyarrow.parquet", "python_calamine"))
    write_csv(space, "train.csv", "text,label", [(text, {"a": "=1+1", "b": "007"}[one]) for text, one, *_ in tickets()])
    space.run(TUNE)
    notes = ["=A1", 'two\nlines, "quoted"', "<r>0012</r>"]
    rows = [
        {"id": 2**60 + at, "label": note, "text": text}
        for at, (note, text) in enumerate(zip(notes, ["red", None, "cat"], strict=True))
    ]
    space.write("test.csv", json.dumps(rows))
    for suffix in ("txt", "csv", "jsonl", "parquet", "xlsx"):
        space.run(f"{PREDICT} p.{suffix} --keep_columns id label --output_prob --skip_bad_rows")
    typed = list(map(json.loads, (space.folder / "p.jsonl").read_text().splitlines()))
    assert [(row["id"], row["input_label"]) for row in typed] == [(row["id"], row["label"]) for row in rows]
    assert [row["label"] and sum(row["prob"]) for row in typed] == [pytest.approx(1), None, pytest.approx(1)]
    assert parquet.read_table("p.parquet").to_pylist() == typed
    sheet = calamine.CalamineWorkbook.from_path("p.xlsx").get_sheet_by_index(0).to_python()
    assert [row[:3] for row in sheet[1:]] == [[str(one["id"]), one["input_label"], one["label"] or ""] for one in typed]
    for row, plain in zip(read_csv(space, "p.csv"), read_csv(space, "p.txt", "\t"), strict=True):
        assert row == plain | dict(zip(("prob_007", "prob_=1+1"), plain["prob"].split() or ["", ""], strict=True))
    assert [row["input_label"] for row in read_csv(space, "p.csv")] == ["'=A1", *notes[1:]]
    assert [row.cells["label"] for row in read_table("p.csv", ["label"], [], Tally())] == [
        one["label"] or "" for one in typed
    ]
    assert "lacks the column 'key' of --keep_columns" in space.error(f"{PREDICT} p.csv --keep_columns key")
    space.run(f"{PREDICT} p.csv --plain_cells --output_prob --skip_bad_rows")
    assert (space.folder / "p.csv").read_text().startswith("label\tprob\n")
