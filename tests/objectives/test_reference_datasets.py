"""Datasets that the original wrote: we read them, train on them, and cut their corpora into the same examples."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

from tencentpretrain.objectives import str2objective
from tests import media
from tests.support import COMPAT, needs_shared, plain, plan_for

pytestmark = needs_shared

FOLDER = COMPAT / "datasets"
COMMANDS = {path.parent.name: path.read_text().partition("preprocess.py")[2] for path in FOLDER.glob("*/cmd.txt")}
PROCESSORS = {name: re.search(r"--data_processor (\w+)", command)[1] for name, command in COMMANDS.items()}
MEDIA_CASES = sorted(
    name for name, processor in PROCESSORS.items() if str2objective[processor].dataset.format.has_media
)
CASES = sorted(PROCESSORS.keys() - MEDIA_CASES)
# The original drew the masks of these and of t5_dynamic at random, so they have no batch to compare with.
MASKED_IN_TRAINING = ["bert_dynamic", "cls_mlm_dynamic", "mlm_dynamic", "mlm_full_sentences"]
IDENTICAL = "lm lm_full_sentences lm_json llm_pretrain llm_sft bilm mt prefixlm cls gsg mlm_dynamic mlm_full_sentences"
IDENTICAL += " t5_dynamic cls_mlm_dynamic"


def training_flags(space, case):
    processor = PROCESSORS[case]
    space.config_for(processor)
    flags = f"--config_path config.json --data_processor {processor} --vocab_path {FOLDER}/vocab.txt"
    return flags + f" --tgt_vocab_path {FOLDER}/tgt_vocab.txt --tgt_tokenizer char" * (processor == "mt")


def examples(space, case, dataset):
    loader = plan_for(f"{training_flags(space, case)} --dataset_path {dataset}").loaders["train"]
    return [loader.example(index, np.random.default_rng(index)) for index in range(len(loader))]


@pytest.mark.parametrize("case", CASES)
def test_training_on_it_lowers_the_loss(space, case):
    flags = f"{training_flags(space, case)} --dataset_path {FOLDER / case}/dataset.pt --output_model_path out"
    space.run(f"pretrain {flags} --total_steps 30 --report_steps 10 --batch_size 4 --learning_rate 1e-3")
    first, *_, last = space.metrics("out", "train")
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize("case", IDENTICAL.split())
def test_our_preprocessor_yields_the_same_examples(space, case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(FOLDER)
        flags = COMMANDS[case] + (" --unescape_newlines" if case == "llm_sft" else "")
        space.run(f"preprocess {flags} --dataset_path {shlex.quote(str(space.folder / 'ours.pt'))}")
    ours, theirs = examples(space, case, "ours.pt"), examples(space, case, FOLDER / case / "dataset.pt")
    assert len(theirs) == len(json.loads((FOLDER / case / "expected.json").read_text())["records"])
    if PROCESSORS[case] in ("cls", "cls_mlm"):  # The original cuts all of the last row's second text.
        assert theirs.pop().streams["src"].segments.tolist() == [1] * 18
        assert ours.pop().streams["src"].segments.tolist() == [1] * 13 + [2] * 5
    assert list(map(plain, ours)) == list(map(plain, theirs))


@pytest.mark.parametrize("case", MASKED_IN_TRAINING)
def test_records_without_stored_masks_get_ours(space, case):
    records = json.loads((FOLDER / case / "expected.json").read_text())["records"]
    for example, ((original, _padding), *_) in zip(
        examples(space, case, FOLDER / case / "dataset.pt"), records, strict=True
    ):
        ids, answers = example.streams["src"].ids.copy(), example.labels["mlm"]
        assert len(answers.positions) == max(1, round(0.15 * len(ids)))
        ids[answers.positions] = answers.values
        assert ids.tolist() == original


@pytest.mark.parametrize("case", sorted(set(CASES) - {*MASKED_IN_TRAINING, "t5_dynamic"}))
def test_records_become_the_rows_of_the_originals_batch(space, case):
    expected = json.loads((FOLDER / case / "expected.json").read_text())
    ours = examples(space, case, FOLDER / case / "dataset.pt")
    assert len(ours) == len(expected["records"])
    batch = expected["batch"]
    for row, example in enumerate(ours):
        assert len(example.labels) == sum(key.startswith("tgt") for key in batch.keys() - {"tgt_in", "tgt_seg"})
        for name, (ids, seg) in {"src": ("src", "seg"), "tgt": ("tgt_in", "tgt_seg")}.items():
            if ids in batch:
                text = example.streams[name]
                assert text.ids.tolist() == batch[ids][row][: len(text.ids)]
                assert text.segments.tolist() == batch[seg][row][: len(text.ids)]
                # All that may be left off is a closing SEP, whose only use was to predict PAD.
                assert [number for number in batch[ids][row][len(text.ids) :] if number] in ([], [3])
        for name, answers in example.labels.items():
            theirs = next(batch[key][row] for key in (f"tgt_{name}", "tgt_out", "tgt") if key in batch)
            if isinstance(theirs, int):
                assert answers.values.tolist() == [theirs]
            else:
                labelled = {position: value for position, value in enumerate(theirs) if value}
                assert dict(zip(answers.positions.tolist(), answers.values.tolist(), strict=True)) == labelled


@pytest.mark.parametrize("case", MEDIA_CASES)
def test_media_records_are_read_and_equal_ours(space, case):
    import soundfile

    shutil.copytree(FOLDER / "corpora", "corpora")
    shutil.copy(FOLDER / "vocab.txt", "vocab.txt")
    media.random_image_tokenizer(space.folder / "vq")
    for number, name in enumerate(("kite", "cat", "bread")):
        path = space.write(f"media/{name}.png", b"")
        if case == "s2t":
            soundfile.write(path, media.sound(number % 2, number), 8000, format="WAV")
        else:
            media.picture(number % 2, number).save(path)
    space.run(f"preprocess {COMMANDS[case]} --dataset_path ours.pt")
    ours, theirs = examples(space, case, "ours.pt"), examples(space, case, FOLDER / case / "dataset.pt")
    assert len(theirs) == len(json.loads((FOLDER / case / "expected.json").read_text())["records"])
    assert list(map(plain, ours)) == list(map(plain, theirs))
    flags = f"{training_flags(space, case)} --dataset_path {FOLDER / case}/dataset.pt --output_model_path out"
    space.run(f"pretrain {flags} --total_steps 2 --batch_size 2")
