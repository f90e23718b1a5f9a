"""What is right for an example is never its negative. With no other candidate left, the loss is 0."""

import json
import math
import shutil

import pytest

from tests import media
from tests.support import Workspace, takes_long, torchrun
from tests.task_cases import BERT, tsv

ONCE = "--report_steps 1 --batch_size 2 --precision fp32"
RETRIEVER = f"finetune retriever {BERT} --train_path data --dev_path data --epochs_num 1"
SIMCSE = f"finetune simcse {BERT} --train_path data --dev_path dev --epochs_num 1 --pooling mean"


def record(question, *positives, **others):
    return {"question": question, "positive_ctxs": [{"text": text} for text in positives], **others}


def retriever(*records, flags=""):
    def write(space):
        space.config("ict/tiny")
        space.write("data", "\n".join(map(json.dumps, records)))
        return f"{RETRIEVER} {flags}"

    return write


def simcse(header, *rows):
    def write(space):
        space.config()
        tsv(header, rows)(space)
        tsv("label text_a text_b", [(0, "red", "cat"), (1, "red", "blue")])(space, "dev")
        return SIMCSE

    return write


def pretraining(space, processor, corpus):
    space.write("corpus.tsv", corpus)
    space.run(f"preprocess --data_processor {processor} --corpus_path corpus.tsv --vocab_path vocab.txt")
    space.config_for(processor)
    return "pretrain --config_path config.json --total_steps 1"


def ict(first, second):
    return lambda space: pretraining(space, "ict", f"id\ttext\ttitle\n1\t{first}\tred\n2\t{second}\tblue\n")


def clip(caption, image):
    def write(space):
        for number in range(2):
            media.picture(number, 0).save(f"{number}.png")
        shutil.copy("0.png", "copy.png")
        return pretraining(space, "clip", f"text\tpath\nred\t0.png\n{caption}\t{image}.png\n")

    return write


TITLED = {"question": "blue", "positive_ctxs": [{"title": "owl", "text": "Cat  dog"}]}
HARD = "--train_with_neg --train_hard_neg 1"
ALL_RIGHT = {
    "second positive": retriever(record("red", "cat", "dog"), record("blue", "dog", "cat")),
    "repeated question": retriever(record("red", "cat"), record("Red", "dog")),
    "copy under a title": retriever(record("red", "cat dog"), TITLED),
    "right hard negative": retriever(
        record("red", "cat", "dog", hard_negative_ctxs=[{"text": "dog"}]), record("blue", "cat", "dog"), flags=HARD
    ),
    "repeated text": simcse("text_a", ["red cat"], ["red cat"]),
    "shared partner": simcse("text_a text_b", ["red", "cat"], ["blue", "cat"]),
    "two partners": simcse("text_a text_b", ["red", "cat"], ["red", "dog"]),
    "reversed pair": simcse("text_a text_b", ["red", "cat"], ["cat", "red"]),
    "copied block": ict("Cat dog. Fox owl.", "Cat dog. Fox owl."),
    "shared caption": clip("red", "1"),
    "copied image": clip("cat", "copy"),
}
SOME_WRONG = {
    "retriever": retriever(record("red", "cat", "dog"), record("blue", "dog")),
    "simcse": simcse("text_a text_b", ["red", "cat"], ["blue", "dog"]),
    "ict": ict("Cat dog. Fox owl.", "Bee ant. Cow hen."),
    "clip": clip("cat", "1"),
}


def first_loss(space, output="out"):
    return space.metrics(output, "train")[0]["loss"]


@pytest.mark.parametrize("case", [*ALL_RIGHT, *SOME_WRONG])
def test_only_wrong_candidates_are_negatives(space, case):
    space.vocabulary()
    space.run(f"{(ALL_RIGHT | SOME_WRONG)[case](space)} {ONCE} --output_model_path out")
    assert math.isfinite(first_loss(space))
    assert (first_loss(space) == 0) == (case in ALL_RIGHT)


def test_any_right_passage_ranks_first(space):
    space.vocabulary()
    space.run(f"{ALL_RIGHT['second positive'](space)} --epochs_num 0 --output_model_path out")
    (scores,) = space.metrics("out", "dev")
    assert (scores["loss"], scores["mrr"]) == (0, 1)


@takes_long
def test_nor_is_a_right_candidate_on_another_rank(space, monkeypatch):
    cases, lines = ["second positive", "right hard negative", "two partners", "copied block", "copied image"], {}
    folders = {case: Workspace(space.write(f"{case}/data", "").parent) for case in [*cases, "retriever"]}
    for case, own in folders.items():
        monkeypatch.chdir(own.folder)
        own.vocabulary()
        lines[f"{case}/ddp"] = f"{(ALL_RIGHT | SOME_WRONG)[case](own)} {ONCE} --batch_size 1 --output_model_path out"
    space.write("lines.json", json.dumps(lines))
    process = space.start("-m tests.rank_driver lines.json", torchrun(2))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output[-6000:]
    assert [case for case, own in folders.items() if first_loss(own) == 0] == cases
