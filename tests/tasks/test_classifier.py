"""run_classifier.py and its inference twin."""

import csv
import io
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tests.support import DATA, needs_shared, table, untimed

TUNE = "finetune classifier --train_path train.tsv --dev_path dev.tsv --batch_size 8 --learning_rate 1e-3"
SCRATCH = f"{TUNE} --config_path config.json --vocab_path vocab.txt"
PREDICT = "infer classifier --load_model_path out --test_path dev.tsv --prediction_path predicted.tsv"


@pytest.fixture
def space(space):
    space.vocabulary()
    space.config()
    space.write("train.tsv", table(100))
    space.write("dev.tsv", table(20, seed=1))
    return space


def column(space, name, index=0):
    return [row[index] for row in csv.reader((space.folder / name).read_text().splitlines(), delimiter="\t")]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_a_pretrained_checkpoint_tunes_and_predicts_with_no_other_file(space):
    space.dataset("bert")
    space.run("pretrain --config_path config.json --output_model_path base --total_steps 5")
    for name in ("config.json", "vocab.txt", "dataset.pt"):
        (space.folder / name).unlink()
    log = space.run(
        f"{TUNE} --pretrained_model_path base-5 --output_model_path out --test_path dev.tsv --report_steps 5"
    ).log
    assert "new head" in log
    assert "left over: target.mlm, target.sp" in log
    assert re.search(r"Epoch id: 1, Training steps: 5, Avg loss: \d\.\d{3}\n", log)
    assert "Acc. (Correct/Total): 1.0000 (20/20) \n" in log
    assert {"output_layer_1.weight", "output_layer_2.bias"} < space.weights("out").keys()
    space.run(f"{PREDICT} --output_logits --output_prob")
    assert column(space, "predicted.tsv") == column(space, "dev.tsv")
    logits, chances = (
        torch.tensor([list(map(float, cell.split())) for cell in column(space, "predicted.tsv", at)[1:]])
        for at in (1, 2)
    )
    torch.testing.assert_close(logits.softmax(1), chances)
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(20) % 2)
    assert space.metrics("out", "test")[0]["loss"] == pytest.approx(loss.item(), abs=1e-6)


@pytest.mark.parametrize("labels", [("neg", "pos"), ("1", "2"), ("0", "5"), ("0.0", "1.0"), ("差", "好")])
def test_labels_are_written_back_as_they_were_given(space, labels):
    space.write("train.tsv", table(100, labels=labels))
    space.write("dev.tsv", table(20, 1, labels))
    space.run(f"{SCRATCH} --output_model_path out")
    space.run(PREDICT)
    assert column(space, "predicted.tsv") == column(space, "dev.tsv")


def test_a_classifier_of_the_original_predicts_given_its_config(space):
    space.run(f"{SCRATCH} --output_model_path out")
    torch.save(dict(space.weights("out")), "out")
    space.run(f"{PREDICT} --config_path config.json --vocab_path vocab.txt --labels_num 2")
    assert column(space, "predicted.tsv") == column(space, "dev.tsv")


def test_pairs_use_their_second_text(space):
    for name in ("train.tsv", "dev.tsv"):
        text = (space.folder / name).read_text()
        space.write(name, text.replace("\t", "\tred\t").replace("red\ttext_a", "text_a\ttext_b"))
    space.run(f"{SCRATCH} --output_model_path out --epochs_num 6 --pooling mean")
    assert space.metrics("out", "dev")[-1]["acc"] == 1
    space.write("dev.tsv", table(4))
    assert "text_b" in space.error(PREDICT)


def test_it_resumes_exactly_inside_an_epoch(space):
    space.run(f"{SCRATCH} --output_model_path whole --accumulation_steps 2")
    space.run(f"{SCRATCH} --output_model_path parts --accumulation_steps 2 --stop_at_step 18")
    space.run(f"{TUNE} --output_model_path parts --resume")
    space.assert_same_weights("whole", "parts")
    assert untimed(space.metrics("whole")) == untimed(space.metrics("parts"))


def test_the_model_is_saved_even_if_the_dev_score_stays_zero(space):
    space.write("dev.tsv", table(20, labels=("1", "0")))
    space.run(f"{SCRATCH} --output_model_path out --epochs_num 1 --batch_size 2 --test_path dev.tsv")
    assert [row["acc"] for row in space.metrics("out") if row["split"] != "train"] == [0, 0]


FORMS = {
    "bom and crlf": lambda rows: "\ufeff" + as_csv(rows, delimiter="\t"),
    "utf-16": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "commas": as_csv,
    "semicolons, all quoted": lambda rows: as_csv(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "title and blank rows": lambda rows: as_csv([["Reviews"], [], *rows[:5], [], ["", ""], *rows[5:]], delimiter="\t"),
    "header": lambda rows: as_csv(
        [["id", " Text A", "LABEL "], *([7, *row[::-1]] for row in rows[1:])], delimiter="\t"
    ),
    "json lines": lambda rows: "\n".join(json.dumps({"label": int(label), "text_a": text}) for label, text in rows[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_saved_another_way_gives_the_same_model_and_predictions(space, form):
    results = []
    for name in ("clean", "out"):
        space.run(f"{SCRATCH} --output_model_path {name} --epochs_num 1")
        space.run(f"{PREDICT} --load_model_path {name} --output_logits")
        results.append((space.folder / "predicted.tsv").read_text())
        for file, text in (("train.tsv", table(100)), ("dev.tsv", table(20, seed=1))):
            space.write(file, FORMS[form]([line.split("\t") for line in text.splitlines()]))
    space.assert_same_weights("clean", "out")
    assert results[0] == results[1]


@given(
    st.lists(st.text('ab ,;"\t\n', min_size=1).filter(lambda text: text == text.strip()), min_size=1),
    st.sampled_from(",;"),
)
def test_any_cell_survives_a_spreadsheet(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text(as_csv([("label", "text_a"), *(("1", text) for text in texts)], delimiter=delimiter), newline="")
    assert [row.cells["text_a"] for row in read_table(str(path), ["label", "text_a"], [], Tally())] == texts


def test_quotation_marks_in_a_plain_tsv_are_text(space):
    texts = ['"open', "plain", 'closed"', '"both"', '"one" and "two"']
    path = space.write("quotes.tsv", "text_a\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row.cells["text_a"] for row in read_table(str(path), ["text_a"], [], Tally())] == texts


@needs_shared
@pytest.mark.parametrize("name", ["book_review/train.tsv", "sst2/train.tsv", "stsb/train.tsv", "stsb/dev.tsv"])
def test_real_tables_are_split_at_tabs_only(name):
    expected = [line.split("\t")[1] for line in (DATA / name).read_text().rstrip("\n").split("\n")[1:]]
    assert [row.cells["text_a"] for row in read_table(str(DATA / name), ["text_a"], [], Tally())] == expected


@pytest.mark.parametrize(
    ("name", "content", "causes"),
    [
        ("train.tsv", table(4) + "1\tred\textra\n", ["train.tsv:6", "3 cells"]),
        ("train.tsv", table(4) + "\tred\n", ["train.tsv:6", "label is empty"]),
        ("train.tsv", table(4).replace("text_a", "body"), ["train.tsv:1", "text_a"]),
        ("train.tsv", table(1), ["train.tsv", "only the label"]),
        ("dev.tsv", table(4) + "7\tred\n", ["dev.tsv:6", "'7'"]),
        ("dev.tsv", "", ["dev.tsv", "empty"]),
    ],
    ids=range(6),
)
def test_bad_tables_are_named_before_training(space, name, content, causes):
    space.write(name, content)
    message = space.error(f"{SCRATCH} --output_model_path out")
    assert all(cause in message for cause in causes), message
    assert not list(space.folder.glob("out*"))


def test_bad_rows_can_be_skipped_and_are_counted(space):
    space.write("train.tsv", table(20) + "1\tred\textra\n")
    log = space.run(f"{SCRATCH} --output_model_path out --epochs_num 1 --skip_bad_rows").log
    assert "train.tsv: 21 rows read, 20 kept, 0 truncated, 1 dropped" in log
    space.write("dev.tsv", table(2) + "1\tred\textra\n1\tcat\n")
    space.run(f"{PREDICT} --skip_bad_rows")
    assert [bool(label) for label in column(space, "predicted.tsv")] == [True, True, True, False, True]


@pytest.mark.parametrize("family", ["gpt2", "rnn", "cnn"])
def test_a_left_to_right_model_cannot_pool_its_first_token(space, family):
    tune = f"{SCRATCH} --output_model_path out --config_path {family}/tiny"
    assert "--pooling" in space.error(tune)
    space.run(f"{tune} --pooling mean --epochs_num 5")
    assert space.metrics("out", "dev")[-1]["acc"] == 1


def test_a_branch_saves_a_model_of_its_own(space):
    space.run(f"{SCRATCH} --output_model_path trunk --stop_at_step 30")
    assert space.metrics("trunk", "dev")[-1]["acc"] == 1
    space.run(f"{TUNE} --output_model_path out --resume_from_checkpoint trunk.state --test_path dev.tsv")
    assert space.metrics("out", "test")[0]["acc"] == 1


def test_a_second_text_that_only_some_records_have_is_used(space):
    rows = [line.split("\t") for line in table(100).splitlines()[1:]]
    records = [
        {"label": label, "text_a": "." if at else text, "text_b": text if at else None}
        for at, (label, text) in enumerate(rows)
    ]
    for name in ("train.tsv", "dev.tsv"):
        space.write(name, "\n".join(map(json.dumps, records)))
    space.run(f"{SCRATCH} --output_model_path out --pooling mean")
    space.run(PREDICT)
    assert column(space, "predicted.tsv")[1:] == [label for label, _ in rows]


def test_odd_labels_are_pointed_out(space):
    space.write("train.tsv", table(8) + "1.0\tcat\n-\t\n" + "pos\tred\nPos.\tred\n" * 2)
    log = space.run(f"{SCRATCH} --output_model_path out --epochs_num 1").log
    assert "'1.0' and '1' are the same number" in log
    assert "'Pos.' and 'pos' look alike" in log
    assert "a single row has the label '-'" in log
