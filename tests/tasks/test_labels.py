"""Which labels are one class, and when a stored head goes on with them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.data.labels import LabelSet
from tests import media
from tests.support import VOCABULARY
from tests.task_cases import BERT, FILES, TEXTS, column, tsv

CODES = ["0117", "117", "345.1", "345.10"]
SPELLINGS = [whole + rest for whole in ("0", "1", "01", "-1") for rest in ("", ".0", ",0", ".00", ".1", ",1", ".10")]
UNSORTED = ["neutral", "entailment", "contradiction"]
START = f"{FILES} --epochs_num 0 --output_model_path out"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def space(space):
    space.vocabulary()
    space.config()
    return space


def write(space, labels, name="data"):
    tsv("label text_a", list(zip(labels, TEXTS, strict=False)))(space, name)


def labels_of(path):
    return read_checkpoint(path).about["labels"]


@pytest.mark.parametrize(
    ("seen", "names"),
    [
        (CODES[::-1], CODES),
        (["1.0", "1", "1,0", "+1", "1.00", "0.0"], ["0.0", "1"]),
        (["250.00", "250.0", "250.01"], ["250.0", "250.00", "250.01"]),
        (["10", "2", "00", "0"], ["0", "00", "2", "10"]),
        (["0,5", "0.5", "1", "1.0"], ["0.5", "1"]),
    ],
)
def test_which_spellings_are_one_label(seen, names):
    labels = LabelSet.of(seen)
    assert [name.replace(",", ".") for name in labels.names] == names
    assert all(labels.find(name) is not None for name in seen)


@given(st.lists(st.sampled_from(SPELLINGS), min_size=1))
def test_stored_names_number_the_training_labels_as_before(seen):
    labels = LabelSet.of(seen)
    assert labels.names == LabelSet.of(seen[::-1]).names
    assert {LabelSet(labels.names).number(name) for name in seen} == set(range(len(labels)))


@pytest.mark.parametrize("form", ["table", "json"])
def test_codes_are_learned_apart(space, form):
    words = ["red", "blue", "cat", "dog"]
    pairs = list(zip(CODES, words, strict=True)) * 4
    tsv("label text_a", pairs)(space)
    if form == "json":  # All but the first are JSON's numbers.
        lines = (f'{{"label": {code}, "text_a": "{word}"}}\n'.replace("0117", '"0117"') for code, word in pairs)
        space.write("data", "".join(lines))
    flags = "--epochs_num 12 --batch_size 8 --learning_rate 3e-3 --dropout 0 --pooling mean"
    assert "are two classes" in space.run(f"finetune classifier {BERT} {FILES} --output_model_path out {flags}").log
    assert tencentpretrain.load("out").predict(words) == CODES
    write(space, ["00117"], "other")
    assert "'00117' is not among" in space.error("evaluate --load_model_path out --test_path other")


def test_a_model_that_merged_codes_is_still_scored_on_them(space):
    write(space, ["117", "117", "345.1", "345.1"])
    write(space, CODES, "codes")
    space.run(f"finetune classifier {BERT} {START}")
    merged, apart = (space.run(f"evaluate --load_model_path out --test_path {name}") for name in ("data", "codes"))
    assert apart.out == merged.out
    assert "no label '0117', so it counts as '117' (2 such" in apart.log


def test_pretraining_keeps_codes_apart(space):
    space.write("corpus.txt", "".join(f"{code}\tred\n" for code in CODES))
    space.run("preprocess --data_processor cls --corpus_path corpus.txt --vocab_path vocab.txt")
    space.config_for("cls")
    space.run("pretrain --config_path config.json --total_steps 1 --batch_size 4 --output_model_path out")
    assert labels_of("out-1") == CODES
    space.write("other.txt", "0345.1\tred\n")
    assert "'0345.1' is not among" in space.error("evaluate --load_model_path out-1 --corpus_path other.txt")


def test_a_pretrained_model_that_merged_codes_is_still_scored_on_them(space):
    space.dataset("cls")
    space.config_for("cls")
    space.run("pretrain --config_path config.json --total_steps 1 --batch_size 4 --output_model_path out")
    space.write("other.txt", "01\tred\n")
    assert "counts as '1'" in space.run("evaluate --load_model_path out-1 --corpus_path other.txt").log


@pytest.mark.parametrize(
    ("cells", "flags", "names"),
    [
        (["0117,4019", "117"], "", ["0117", "117", "4019"]),
        (["4019", "428,4019"], "", ["428", "4019"]),
        (["345.1 345.10", "[345.1]"], "", ["345.1", "345.10"]),
        (["0,3", "1"], "", ["0", "1", "2", "3"]),
        (["0", "5"], "--labels_num 7", list("0123456")),
    ],
)
def test_only_ids_keep_empty_places_in_a_multi_label_head(space, cells, flags, names):
    write(space, cells)
    space.run(f"finetune classifier_multi_label {BERT} {START} {flags}")
    assert labels_of("out") == names


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda names: str(np.array(names))])
def test_a_list_in_a_cell_gives_its_items_and_predictions_read_back(space, spell):
    names = ["Arts, crafts", "it's 🙂"]
    write(space, [spell(names), spell(names[:1]), spell([])])
    space.run(f"finetune classifier_multi_label {BERT} {START}")
    assert labels_of("out") == names
    weights = space.weights("out")
    weights["output_layer_2.bias"].fill_(100)
    torch.save(weights, "out")
    space.run("infer classifier_multi_label --load_model_path out --test_path data --prediction_path predicted")
    assert json.loads((space.folder / "predicted").read_text().splitlines()[1]) == names


def test_labels_that_another_mark_joins_get_a_warning(space):
    write(space, ["428.0;V10.1", "428.0;250.0"])
    assert "'428.0;V10.1' counts as one label" in space.run(f"finetune classifier_multi_label {BERT} {START}").log


def test_the_originals_multi_label_head_keeps_the_places_of_its_ids(space):
    write(space, ["0", "6"])
    space.run(f"finetune classifier_multi_label {BERT} {START} --labels_num 7")
    torch.save(dict(space.weights("out")), "bare")
    space.run(f"finetune classifier_multi_label {BERT} {START}2 --pretrained_model_path bare --seed 1")
    space.assert_same_weights("out", "out2")


def save_theirs(kind, names, **config):
    transformers = pytest.importorskip("transformers")
    config |= SIZES | {"id2label": dict(enumerate(names)), "initializer_range": 1.0}
    torch.manual_seed(0)
    if kind == "ViTForImageClassification":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**config, image_size=8, patch_size=4))
        reader = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    else:
        model = getattr(transformers, kind)(transformers.BertConfig(**config, vocab_size=len(VOCABULARY)))
        reader = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)})
    model.save_pretrained("theirs")
    reader.save_pretrained("theirs")
    return model.classifier.weight.detach()


def predictions(space, task, model):
    flags = "" if task == "ner" else "--output_logits"
    space.run(f"infer {task} --load_model_path {model} --test_path data --prediction_path predicted {flags}")
    return (space.folder / "predicted").read_text()


@pytest.mark.parametrize(
    ("task", "kind", "names", "used"),
    [
        ("classifier", "BertForSequenceClassification", UNSORTED, 3),
        ("classifier", "BertForSequenceClassification", UNSORTED, 2),
        ("classifier", "BertForSequenceClassification", ["2", "0", "1"], 3),
        ("classifier_multi_label", "BertForSequenceClassification", UNSORTED, 3),
        ("classifier_multi_label", "BertForSequenceClassification", ["2", "0", "1"], 3),
        ("ner", "BertForTokenClassification", ["I-X", "O", "B-X"], 3),
        ("image_classifier", "ViTForImageClassification", UNSORTED, 3),
    ],
)
def test_a_head_is_kept_in_its_own_order(space, task, kind, names, used):
    problem_type = "multi_label_classification" if task == "classifier_multi_label" else None
    save_theirs(kind, names, problem_type=problem_type)
    if task == "image_classifier":
        inputs, header = column(media.table(space, ["path"], count=6)), "label path"
    else:
        inputs, header = VOCABULARY[5:17], "label text_a"
    tsv(header, [(names[row % used], one) for row, one in enumerate(inputs)])(space)
    assert "new head" not in space.run(f"finetune {task} --pretrained_model_path theirs {START}").log
    assert labels_of("out") == names
    assert predictions(space, task, "out") == predictions(space, task, "theirs")


def test_unnamed_classes_are_ids(space):
    head = save_theirs("BertForSequenceClassification", ["LABEL_0", "LABEL_1"])
    write(space, ["1", "0"])
    space.run(f"finetune classifier --pretrained_model_path theirs {START}")
    assert labels_of("out") == ["0", "1"]
    assert torch.equal(space.weights("out")["output_layer_2.weight"], head)


@pytest.mark.parametrize(
    ("names", "used", "flags"),
    [(UNSORTED, ["a", "b", "c"], ""), (UNSORTED, UNSORTED[:2], "--labels_num 2"), (["0", "1", "2"], ["0", "1"], "")],
)
def test_another_tasks_head_is_replaced_with_a_warning(space, names, used, flags):
    head = save_theirs("BertForSequenceClassification", names)
    write(space, used)
    assert (
        "replaced by a random" in space.run(f"finetune classifier --pretrained_model_path theirs {START} {flags}").log
    )
    assert labels_of("out") == sorted(used)
    assert not torch.equal(space.weights("out")["output_layer_2.weight"], head[: len(used)])


def test_a_head_passes_between_pretraining_and_fine_tuning(space):
    head = save_theirs("BertForSequenceClassification", UNSORTED)
    space.write("corpus.txt", "".join(f"{name}\tred\n" for name in sorted(UNSORTED)))
    space.run("preprocess --data_processor cls --corpus_path corpus.txt --vocab_path vocab.txt")
    flags = "--target cls --total_steps 1 --batch_size 3 --learning_rate 1e-9"
    space.run(f"pretrain --pretrained_model_path theirs --output_model_path more {flags}")
    write(space, UNSORTED)
    space.run(f"finetune classifier --pretrained_model_path more-1 {START}")
    assert labels_of("out") == UNSORTED
    torch.testing.assert_close(space.weights("out")["output_layer_2.weight"], head)


def test_dbqa_ranks_by_the_label_1_wherever_the_head_has_it(space):
    save_theirs("BertForSequenceClassification", ["1", "0"])
    rows = [(0, 1, "red", "cat"), (0, 0, "red", "dog")]
    tsv("qid label text_a text_b", rows)(space)
    space.run(f"finetune dbqa --pretrained_model_path theirs {START}")
    right, wrong = (float(cell.split()[0]) for cell in column(predictions(space, "classifier", "theirs"), 1))
    assert space.metrics("out", "dev")[0]["mrr"] == (1 if right > wrong else 0.5)


@pytest.mark.parametrize(("logits", "is_odd"), [(["3 0", "0 3"], False), (["0 3", "3 0"], True)])
def test_a_teacher_with_another_order_is_pointed_out(space, logits, is_odd):
    rows = ({"label": label, "text_a": "red", "logits": own} for label, own in zip("ab", logits, strict=True))
    space.write("data", "\n".join(map(json.dumps, rows)))
    assert ("another order" in space.run(f"finetune classifier {BERT} {START} --soft_targets").log) == is_odd
