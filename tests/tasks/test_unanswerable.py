"""SQuAD 2's questions that have no answer."""

import json

import pytest

from tests.task_cases import BERT, FILES

# The answer is the animal, if there is one. Some passages take two windows.
PASSAGES = {
    "red cat blue": "cat",
    "red green blue": "",
    "red green blue pink grey black dog": "dog",
    "red green blue pink grey black white": "",
}
TUNE = f"finetune cmrc {BERT} {FILES} --seq_length 9 --doc_stride 4 --output_model_path out"
INFER = "infer cmrc --load_model_path out --test_path data --prediction_path answers.json"
NO_ANSWERS = [
    {"answers": []},
    {"answers": {"text": [], "answer_start": []}},
    {"answers": [{"text": "", "answer_start": -1}]},
    {"answers": [{"text": "red", "answer_start": 0}], "is_impossible": True},
    {"is_impossible": True},
]


def write(space, no_answer, passages=PASSAGES, name="data"):
    space.vocabulary()
    space.config()
    rows = (
        {"id": text, "question": ".", "context": text} | ({"answers": [{"text": answer}]} if answer else no_answer)
        for text, answer in passages.items()
    )
    space.write(name, "\n".join(map(json.dumps, rows)))


def answers(space, flags=""):
    space.run(f"{INFER} {flags}")
    return json.loads((space.folder / "answers.json").read_text())


def test_they_are_learned_and_left_empty(space):
    write(space, NO_ANSWERS[0])
    space.run(f"{TUNE} --epochs_num 50 --learning_rate 3e-3 --dropout 0")
    last = space.metrics("out", "dev")[-1]
    assert (last["squad_em"], last["answerable_em"], last["unanswerable_acc"]) == (1, 1, 1)
    assert answers(space) == PASSAGES
    assert all(answers(space, "--empty_answer_margin 1000").values())


@pytest.mark.parametrize("no_answer", NO_ANSWERS)
def test_they_count_in_the_scores(space, no_answer):
    write(space, no_answer)
    space.run(f"{TUNE} --epochs_num 0 --empty_answer_margin=-1000")
    (scores,) = space.metrics("out", "dev")
    assert [scores[name] for name in ("em", "f1", "squad_em", "squad_f1")] == [0.5] * 4
    assert (scores["answerable_f1"], scores["unanswerable_acc"]) == (0, 1)


def test_a_model_that_met_none_always_answers(space):
    write(space, NO_ANSWERS[0])
    write(space, None, {"red cat blue": "cat"}, "answerable")
    assert "2 questions have no answer and count as wrong" in space.run(f"{TUNE} --train_path answerable").log
    assert space.metrics("out", "dev")[-1]["unanswerable_acc"] == 0
    assert all(answers(space).values())
