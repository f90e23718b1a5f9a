"""Unbalanced classes, the choice of the best model, and predictions with their probabilities and places."""

import csv
import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.data.entities import entities_of, word_spans
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers.word_piece import CHUNK, split_chunk
from tests.support import TOPICS, sentence, table, takes_long

RATE = "--learning_rate 3e-3 --adam_bias_correction"
LABELS = ["common", "<b>rare</b>"]


def tune(space, flags="", task="classifier", rows="train.tsv"):
    space.vocabulary()
    model = f"--config_path {space.config(dropout=0)} --vocab_path vocab.txt --output_model_path out --overwrite"
    return space.run(f"finetune {task} {model} --train_path {rows} --dev_path {rows} {RATE} {flags}").log


def unbalanced(space):
    """`owl` is all that the rare class says, and the common one says it twice as often."""
    rows = ["common\tred green"] * 24 + ["common\towl"] * 8 + [f"{LABELS[1]}\towl"] * 4
    space.write("train.tsv", "\n".join(["label\ttext_a", *rows]))


@pytest.mark.parametrize(
    ("task", "mean"), [("classifier", "f1"), pytest.param("classifier_multi_label", "macro_f1", marks=takes_long)]
)
def test_balanced_weights_bring_a_rare_class_back(space, task, mean):
    unbalanced(space)
    log = tune(space, "--epochs_num 40 --batch_size 36", task)
    assert f"--best_metric {mean}" in next(line for line in log.splitlines() if "--class_weights balanced" in line)
    assert space.metrics("out", "dev")[-1][f"recall/{LABELS[1]}"] == 0
    log = tune(space, f"--epochs_num 40 --batch_size 36 --class_weights balanced --best_metric {mean}", task)
    assert "unbalanced" not in log
    last = space.metrics("out", "dev")[-1]
    scores = [last[f"{measure}/{LABELS[1]}"] for measure in ("precision", "recall", "f1", "support")]
    assert scores == pytest.approx([1 / 3, 1, 0.5, 4])
    assert last[mean] == pytest.approx((last["f1/common"] + 0.5) / 2)
    space.run("report out")
    page = Path("report.html").read_text()
    assert "<td>&lt;b&gt;rare&lt;/b&gt;<td>0.3333<td>1<td>0.5<td>4" in page
    assert "<figcaption>recall/" not in page


def test_the_weighted_loss_is_torchs(space):
    unbalanced(space)
    tune(space, "--epochs_num 1 --batch_size 18 --accumulation_steps 2 --class_weights balanced --learning_rate 0")
    rows = [line.split("\t") for line in Path("train.tsv").read_text().splitlines()[1:]]
    predicted = tencentpretrain.load("out").predict([text for _, text in rows], scores=True)
    logits = torch.tensor([[one[label] for label in LABELS] for one in predicted]).log()
    gold = torch.tensor([LABELS.index(label) for label, _ in rows])
    expected = F.cross_entropy(logits, gold, torch.tensor([1 / 32, 1 / 4]))
    assert space.metrics("out", "train")[-1]["loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(("name", "key", "pick"), [("macro_f1", "f1", max), ("loss", "loss", min), ("acc", "acc", max)])
def test_best_metric_picks_the_saved_model(space, name, key, pick):
    unbalanced(space)
    tune(space, f"--epochs_num 8 --batch_size 4 --class_weights balanced --best_metric {name} --test_path train.tsv")
    assert space.metrics("out", "test")[0][key] == pytest.approx(pick(row[key] for row in space.metrics("out", "dev")))


def test_an_unknown_metric_is_refused_and_a_resumed_run_keeps_its_own(space):
    space.write("train.tsv", table())
    assert "unbalanced" not in tune(space, "--stop_at_step 1 --remove_state")
    line = "finetune classifier --output_model_path out --resume"
    assert "scored by acc, f1, loss" in space.error(f"{line} --best_metric bleu")
    assert "another best_metric" in space.error(f"{line} --best_metric f1")
    assert "Removed out.state" in space.run(line).log
    assert not Path("out.state").exists()
    assert tencentpretrain.load("out").labels == ["0", "1"]
    assert "--remove_state deletes it" in tune(space)


def test_probabilities_come_by_label_in_python_and_in_files(space, caplog):
    space.write("train.tsv", table(labels=("colour", "=animal")))
    tune(space)
    model = tencentpretrain.load("out", output_prob=True)
    assert "scores=True" in caplog.text
    scores = model.predict(["red green .", "cat dog ."], scores=True)
    assert [list(one) for one in scores] == [model.labels] * 2
    assert [max(one, key=one.get) for one in scores] == model.predict(["red green .", "cat dog ."])
    assert sum(scores[0].values()) == pytest.approx(1)
    space.write("new.tsv", "text_a\nred green .\ncat dog .\n")
    for suffix in ("tsv", "csv", "jsonl"):
        space.run(
            f"infer classifier --load_model_path out --test_path new.tsv --prediction_path p.{suffix} --output_prob"
        )
    assert Path("p.tsv").read_text().startswith("label\tprob\n")
    for rows in (
        csv.DictReader(Path("p.csv").read_text().splitlines()),
        map(json.loads, Path("p.jsonl").read_text().splitlines()),
    ):
        for row, expected in zip(rows, scores, strict=True):
            assert list(row) == ["label", "prob", "prob_=animal", "prob_colour"]
            assert {label: float(row[f"prob_{label}"]) for label in expected} == pytest.approx(expected)
    with pytest.raises(InputError, match="no tagger"):
        model.entities(["cat"])


def test_entities_are_found_in_raw_text_of_any_length(space):
    rng, rows = random.Random(0), []
    for _ in range(120):
        words = rng.choices([*TOPICS[0], *TOPICS[1][:3], ".", "?"], k=rng.randint(2, 12))
        rows.append(f"{' '.join(words)}\t{' '.join('B-PET' if word in TOPICS[1] else 'O' for word in words)}\n")
    space.write("train.tsv", "text_a\tlabel\n" + "".join(rows))
    tune(space, "--epochs_num 8 --seq_length 16", "ner")
    assert space.metrics("out", "dev")[-1]["recall/PET"] == 1
    texts = ['Red (Cat) and "dog".', "", "green,\u00a0blue " * 20 + "\tfox!"]
    found = tencentpretrain.load("out").entities(texts)
    places = [[(one["start"], one["end"], one["label"]) for one in own] for own in found]
    assert places == [[(5, 8, "PET"), (15, 18, "PET")], [], [(241, 244, "PET")]]
    assert all(0.5 < one["score"] <= 1 for own in found for one in own)
    space.write("new.txt", f"{texts[0]}\nblue, green\n")
    space.run("infer ner --load_model_path out --test_path new.txt --prediction_path p.jsonl --output_entities")
    first, second = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert first["entities"] == [one | {"score": pytest.approx(one["score"], abs=1e-5)} for one in found[0]]
    assert second == {"entities": []}


@given(st.text(st.sampled_from("aB1 \t.(é中\u00a0\u200b\u0301€_")))
def test_words_are_berts(text):
    words = [word for start, end in word_spans(text) for word in split_chunk(text[start:end], False)]
    assert words == [word for chunk in CHUNK.findall(text) for word in split_chunk(chunk, False)]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X I-Y O I-Y", ["X ab", "X c", "Y d", "Y f"]),
        ("B-X M-X E-X S-X U-X L-X", ["X abc", "X d", "X e", "X f"]),
        ("PER PER ORG O O LOC", ["PER ab", "ORG c", "LOC f"]),
    ],
)
def test_every_scheme_of_tags_makes_entities(tags, expected):
    found = entities_of("abcdef", [(at, at + 1) for at in range(6)], tags.split(), [1] * 6)
    assert [f"{one['label']} {one['text']}" for one in found] == expected


def test_an_answer_has_its_place_and_a_score(space):
    rng, rows = random.Random(0), []
    for number in range(80):
        before, answer = f"{sentence(rng, 0)}  ", rng.choice(TOPICS[1])
        answers = {"text": [answer], "answer_start": [len(before)]}
        rows.append(
            {
                "id": str(number),
                "question": "red",
                "context": f"{before}{answer} {sentence(rng, 0)}",
                "answers": answers,
            }
        )
    space.write("train.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    tune(space, "--epochs_num 5 --batch_size 8 --best_metric loss", "cmrc", "train.jsonl")
    space.run("infer cmrc --load_model_path out --test_path train.jsonl --prediction_path p --output_offsets")
    written = json.loads(Path("p").read_text())
    answers = tencentpretrain.load("out").predict([(row["question"], row["context"]) for row in rows], scores=True)
    for row, answer in zip(rows, answers, strict=True):
        assert written[row["id"]] == answer | {"score": pytest.approx(answer["score"], abs=1e-5)}
        assert answer["start"] == row["answers"]["answer_start"][0]
        assert row["context"][answer["start"] : answer["end"]] == answer["answer"] == row["answers"]["text"][0]
        assert 0.3 < answer["score"] <= 1


def test_raw_lines_are_tagged_whole_and_a_table_needs_its_column(space):
    space.write("train.tsv", "text_a\tlabel\nred cat\tO B-PET\n")
    tune(space, "--epochs_num 30", "ner")
    line = "infer ner --load_model_path out --prediction_path p.jsonl --output_entities --test_path"
    space.write("tabs.txt", "red\tcat\n\nred\tcat\n")
    space.run(f"{line} tabs.txt")
    rows = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert [[one["start"] for one in row["entities"]] for row in rows] == [[4], [], [4]]
    space.write("own.csv", "id,body\n1,red cat\n")
    assert "--text_column" in space.error(f"{line} own.csv")


def test_removing_the_state_spares_what_else_its_folder_holds(space):
    space.write("train.tsv", table(8))
    notes = space.write("disk/notes.txt", "mine")
    Path("out.state").symlink_to("disk")
    tune(space, "--remove_state")
    assert list(notes.parent.iterdir()) == [notes]
