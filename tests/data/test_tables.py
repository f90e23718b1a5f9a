"""Rows pair with their outputs, written tables read back, and no data is lost or misread without a word."""

import csv
import gzip
import io
import json
import random
import re
import tarfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.files.cells import table_line, unmarked
from tencentpretrain.files.text import TextFile
from tests.support import TOPICS, documents, table
from tests.task_cases import prepare

TUNE = "finetune classifier --config_path config.json --vocab_path vocab.txt --train_path train.tsv"
TUNE += " --dev_path train.tsv --output_model_path out --epochs_num 1"
PREDICT = "infer classifier --load_model_path out --test_path test.tsv --prediction_path predicted.tsv"
PREPROCESS = "preprocess --vocab_path vocab.txt --seq_length 32 --data_processor"


@pytest.fixture
def space(space):
    space.vocabulary()
    space.config(layers_num=1)
    space.write("train.tsv", table(8))
    return space


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def written(space):
    with (space.folder / "predicted.tsv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def warnings(result):
    return "\n".join(re.findall(r"WARNING\] (.*)", result.log))


def logits(space, content, flags=""):
    space.write("test.tsv", content)
    result = space.run(f"{PREDICT} --output_logits --batch_size 1 {flags}")
    return [row["logits"] for row in written(space)], warnings(result)


def as_records(texts):
    return "".join(json.dumps({"text_a": text}) + "\n" for text in texts)


def test_predictions_pair_one_to_one_with_the_rows_of_any_table(space):
    space.run(TUNE)
    pieces = [*TOPICS[0], " ", " ", ",", ";", '"', "\n", "\n\n", "\r", "\r\n", "\u2028", "\x85", "\x0c"]
    for seed in range(300):
        rng = random.Random(seed)
        texts = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 6]))) for _ in range(rng.randint(1, 6))] + ["cat"]
        rows = [["text_a"], *([text] for text in texts)]
        if seed % 2:
            rows = [[number or "id", *row] for number, row in enumerate(rows)]
        dialect = {"delimiter": rng.choice("\t,;"), "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        space.write("test.tsv", content := as_csv(rows, **dialect))
        read = [row.cells["text_a"] for row in read_table("test.tsv", ["text_a"], [], Tally(empty_rows="auto"))]
        assert [re.findall("[a-z]+", text) for text in read] == [re.findall("[a-z]+", text) for text in texts], content
        if seed < 4:  # In JSON Lines the rows cannot be in doubt.
            assert logits(space, content)[0] == logits(space, as_records(read))[0]


@pytest.mark.parametrize(
    ("content", "texts", "flag", "other_texts"),
    [
        (
            "text_a\nred\ncat\r dog\nowl\n",
            ["red", "cat dog", "owl"],
            "--lone_cr line_end",
            ["red", "cat", "dog", "owl"],
        ),
        ("text_a\nred\n\ncat\n\n", ["red", "", "cat"], "--empty_rows skip", ["red", "cat"]),
        ("id,text_a\n1,red\n,\n3,cat\n", ["red", "cat"], "--empty_rows keep", ["red", "", "cat"]),
        ('text_a\n"red\ncat"\nowl\n', ["red cat", "owl"], "--literal_quotes true", ['"red', 'cat"', "owl"]),
        ('id\ttext_a\n1\t"red\n2\tcat"\n', ['"red', 'cat"'], "--literal_quotes false", ["red 2 cat"]),
    ],
    ids=range(5),
)
def test_a_table_with_two_readings_names_the_flag_that_decides(space, content, texts, flag, other_texts):
    space.run(TUNE)
    name = flag.split()[0]
    found, warned = logits(space, content)
    assert (found, name in warned) == (logits(space, as_records(texts))[0], True)
    found, warned = logits(space, content, flag)
    assert (found, name in warned) == (logits(space, as_records(other_texts))[0], False)


def test_a_blank_row_keeps_its_place_among_tags(space):
    space.run(f"{prepare(space, 'ner')} --epochs_num 1 --output_model_path out")
    space.write("test.tsv", "text_a\nred green\n\ncat\n")
    space.run(PREDICT.replace("classifier", "ner"))
    assert [len(row["pred_label"].split()) for row in written(space)] == [2, 0, 1]


def test_blank_lines_get_a_vector_if_asked(space):
    space.run(TUNE)
    space.write("lines.txt", "red\n\ncat\n")
    command = "extract_features --load_model_path out --test_path lines.txt --prediction_path vectors"
    assert "--empty_rows keep" in warnings(space.run(command))
    skipping = space.weights("vectors")
    space.run(f"{command} --empty_rows keep")
    torch.testing.assert_close(space.weights("vectors")[[0, 2]], skipping)


def test_a_stray_cr_splits_no_pair(space):
    command = f"{PREPROCESS} mt --corpus_path pairs.tsv --tgt_vocab_path vocab.txt"
    space.write("pairs.tsv", "red\tcat\nred green\tdog\nblue\tfox owl\n")
    space.run(command)
    clean = (space.folder / "dataset.pt").read_bytes()
    space.write("pairs.tsv", "red\tcat\nred\r green\tdog\nblue\tfox\rowl\n")
    assert "pairs.tsv:2" in warnings(space.run(command))
    assert (space.folder / "dataset.pt").read_bytes() == clean


@pytest.mark.parametrize(
    ("labels", "cells"),
    [
        (("=1+1", "@cat"), {"'=1+1", "'@cat"}),
        (("-1", "+1"), {"-1", "+1"}),
        (('"big" cat', "two\tlines\nhere"), {'"big" cat', "two\tlines\nhere"}),
    ],
    ids=range(3),
)
def test_labels_read_back_and_stay_text(space, labels, cells):
    rows = [{"label": labels[row % 2], "text_a": TOPICS[row % 2][0]} for row in range(16)]
    for name in ("train.tsv", "test.tsv"):
        space.write(name, "\n".join(map(json.dumps, rows)))
    space.run(f"{TUNE} --epochs_num 8 --batch_size 4 --learning_rate 3e-3")
    space.run(f"{PREDICT} --output_logits")
    assert {row["label"] for row in written(space)} == cells
    assert all(len([*map(float, row["logits"].split())]) == 2 for row in written(space))
    assert [row.cells["label"] for row in read_table("predicted.tsv", ["label"], [], Tally())] == [*labels] * 8
    space.run(f"{PREDICT} --plain_cells")
    assert (space.folder / "predicted.tsv").read_text().split("\n")[1] == labels[0]


@given(st.lists(st.text("a1=+-@' \"\t\r\n,", max_size=5), min_size=1, max_size=3))
def test_any_row_reads_back_and_holds_no_formula(cells):
    (row,) = csv.reader(io.StringIO(table_line(cells).decode(), newline=""), delimiter="\t")
    assert list(map(unmarked, row)) == cells
    assert not any(re.match(r"\s*([=@]|[-+].*[a=@]|[-+]1[-+]1)", cell) for cell in row)


def tar_gz():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("corpus.txt")
        member.size = len(text := documents().encode())
        tar.addfile(member, io.BytesIO(text))
    return archive.getvalue()


@pytest.mark.parametrize(
    ("content", "processor", "cause"),
    [
        (tar_gz(), "lm", "tar archive"),
        (gzip.compress(gzip.compress(b"red")), "lm", "compressed twice"),
        (json.dumps({"data": ["red"]}, indent=2), "lm", "JSON object"),
        ("id,text\n1,\n2, \n3,\n", "lm", "text is empty in every row"),
        ("\tred\n\tcat\n", "mt --tgt_vocab_path vocab.txt", "source is empty in every row"),
    ],
    ids=range(5),
)
def test_what_is_no_corpus_is_named(space, content, processor, cause):
    space.write("corpus", content)
    assert cause in space.error(f"{PREPROCESS} {processor} --corpus_path corpus")


@pytest.mark.parametrize("processor", ["lm", "bert"])
def test_a_table_is_read_by_its_text_column_or_warned_of(space, processor):
    texts = [text.replace(" .", ", .") for text in documents(6).strip().split("\n\n")]
    command = f"{PREPROCESS} {processor} --corpus_path"
    space.write("corpus.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    space.run(f"{command} corpus.jsonl")
    clean = (space.folder / "dataset.pt").read_bytes()
    numbered = list(enumerate(texts))
    for name, rows in (("corpus.txt", [("id", "Text"), *numbered]), ("corpus.csv", zip(["text", *texts]))):
        space.run(f"{command} {space.write(name, as_csv(rows))}")
        assert (space.folder / "dataset.pt").read_bytes() == clean
    space.write("corpus.csv", as_csv([("id", "body"), *numbered]))
    assert "no column named text" in warnings(space.attempt(f"{command} corpus.csv"))


def test_prose_is_not_taken_for_a_table_or_json(space):
    for text in ("text, red\ngreen\ncat, dog, fox\nowl\n", '["red"] is a list\ncat\n', "[[red]]\ncat\n"):
        log = space.run(f"{PREPROCESS} lm --corpus_path {space.write('corpus.txt', text)}").log
        assert f"{len(text.splitlines())} rows read" in log
        assert "is a table" not in log


@pytest.mark.parametrize(("rows", "column"), [("0\t\tred\n1\t \tcat\n", "text_a"), ("0\tred\t\n1\tcat\t\n", "text_b")])
def test_a_wholly_empty_text_column_is_refused(space, rows, column):
    space.write("train.tsv", f"label\ttext_a\ttext_b\n{rows}")
    assert f"train.tsv: the column {column} is empty in every row" in space.error(TUNE)


@pytest.mark.parametrize(
    ("text", "fate"),
    [("", "rows were dropped"), ("red " * 40, "rows were cut"), ("red\ud800", "rows had"), ("zebra red", "tokens")],
    ids=range(4),
)
def test_losing_more_than_one_percent_is_a_warning(space, text, fate):
    for count in (1, 3):
        texts = [text] * count + ["red green"] * (100 - count)
        space.write(
            "corpus.jsonl", "\n".join(json.dumps({"label": 0, "text_a": one} if one else {"label": 0}) for one in texts)
        )
        warned = warnings(space.run(f"{PREPROCESS} cls --corpus_path corpus.jsonl --skip_bad_rows"))
        assert bool(re.search(rf"{count} of \d+ {fate}", warned)) == (count == 3), warned


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_that_is_no_prose_is_read_as_it_is(space, encoding):
    for text in ("rina\nĠembargo\nĠcapitalism\nĠMin", "##瞎", "aБcДeЖ αb", "a\n" * 50_000 + "红色" * 50_000):
        assert TextFile(space.write("tokens.txt", text.encode(encoding))).text() == text
