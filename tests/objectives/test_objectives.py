"""Every registered objective, from corpus to resumed training; and what each draws."""

import json
import re

import numpy as np
import pytest

from tencentpretrain.config.bundled import bundled_configs
from tencentpretrain.trainer import str2dataloader, str2dataset, str2trainer
from tests.support import ROOT, VOCABULARY, documents, long_except, plan_for, untimed

PAD, UNK, CLS, SEP, MASK = range(5)
SENTINEL = VOCABULARY.index("<extra_id_0>")
TRAIN = "pretrain --config_path config.json --batch_size 8 --learning_rate 1e-3 --split 80,20"
FINE_TUNING_CONFIGS = {"sbert/tiny", "vqvae/tiny"}


def draw(space, processor, flags="", epochs=1, training=""):
    space.dataset(processor, flags)
    space.config_for(processor)
    loader = plan_for(f"--config_path config.json {training}").loaders["train"]
    indices = list(range(len(loader))) * epochs
    assert indices
    return [loader.example(index, np.random.default_rng(seed)) for seed, index in enumerate(indices)]


def uncorrupted(example):
    ids, answers = example.streams["src"].ids.copy(), example.labels["mlm"]
    ids[answers.positions] = answers.values
    return ids


def test_every_objective_of_the_manual_is_registered():
    """The tests below take their cases from these tables, so they would not miss an objective that had dropped out."""
    rows = re.search(r"^\| `--data_processor` .*?\n(.*?)\n\n", (ROOT / "docs/pretraining.md").read_text(), re.M | re.S)
    documented = {name for row in rows[1].splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    for table in (str2dataset, str2dataloader, str2trainer):
        assert set(table) == documented


@pytest.mark.parametrize("processor", long_except(str2trainer, "bert", "lm", "t5", "ict", "vit"))
def test_it_learns_and_resumes_exactly(space, processor):
    space.dataset(processor)
    space.config_for(processor)
    train = f"{TRAIN} --total_steps 60 --report_steps 7 --eval_steps 20 --accumulation_steps 2"
    train += " --adam_bias_correction" * (processor == "clip")  # Large first steps collapse its towers at this rate.
    space.run(f"{train} --output_model_path whole")
    first, *_, last = space.metrics("whole", "valid")
    assert last["loss"] < 0.97 * first["loss"]
    space.run(f"{train} --output_model_path parts --stop_at_step 24")
    assert not (space.folder / "parts-60").exists()
    space.run(f"{train} --output_model_path parts --resume")
    space.assert_same_weights("whole-60", "parts-60")
    assert untimed(space.metrics("whole")) == untimed(space.metrics("parts"))


# Accumulation adds no negatives, so a contrastive loss has its own test, of chunks and ranks.
@pytest.mark.parametrize("processor", [name for name, loader in str2dataloader.items() if not loader.compares_examples])
def test_accumulation_equals_one_large_batch(space, processor):
    space.dataset(processor)
    space.config_for(processor, dropout=0)
    space.run(f"{TRAIN} --output_model_path one --total_steps 6")
    space.run(f"{TRAIN} --output_model_path two --total_steps 12 --batch_size 4 --accumulation_steps 2")
    space.assert_same_weights("one-6", "two-12", atol=1e-5)


@pytest.mark.parametrize(
    "name", sorted({name for name in bundled_configs() if name.endswith("tiny")} - FINE_TUNING_CONFIGS)
)
def test_tiny_configs_train_as_they_are(space, name):
    values = json.loads(bundled_configs()[name].read_text())
    space.dataset(values["data_processor"])
    flags = "--total_steps 20 --report_steps 10 --batch_size 4 --learning_rate 3e-4 --vqgan_model_path vq"
    space.run(f"pretrain --config_path {name} --output_model_path out {flags}")
    first, last = space.metrics("out", "train")
    assert last["loss"] < first["loss"]


def test_masking_takes_15_percent_and_corrupts_80_10_10(space):
    examples = draw(space, "mlm", "--full_sentences", epochs=20)
    seen, originals = [], []
    for example in examples:
        ids, answers = example.streams["src"].ids, example.labels["mlm"]
        assert len(answers.positions) == max(1, round(0.15 * len(ids)))
        seen += ids[answers.positions].tolist()
        originals += answers.values.tolist()
    assert not {PAD, CLS, SEP} & {*seen, *originals}
    assert np.mean(np.array(seen) == MASK) == pytest.approx(0.8, abs=0.02)
    assert np.mean(np.array(seen) == originals) == pytest.approx(0.1, abs=0.02)


def test_f13_spans_are_runs_that_stop_at_special_tokens(space):
    def adjacent_share(flags):
        examples = draw(space, "mlm", f"--full_sentences {flags}", epochs=5)
        assert not any({CLS, SEP} & set(example.labels["mlm"].values.tolist()) for example in examples)
        return np.mean([step == 1 for example in examples for step in np.diff(example.labels["mlm"].positions)])

    assert adjacent_share("--span_masking") > 0.5 > 0.25 > adjacent_share("")


def test_f14_whole_words_are_masked_and_the_ids_stay(space):
    pieces = ["un", "##believ", "##able", "so", "北", "京", "的"]
    space.write("vocab.txt", "\n".join(VOCABULARY[:5] + pieces))
    space.write("corpus.txt", "so unbelievable 北京的 " * 4)
    space.run("preprocess --corpus_path corpus.txt --vocab_path vocab.txt --data_processor mlm --whole_word_masking")
    loader = plan_for("--config_path xlm-roberta/tiny").loaders["train"]
    chosen = set()
    for seed in range(40):
        example = loader.example(0, np.random.default_rng(seed))
        assert uncorrupted(example).tolist() == [CLS, *[8, 5, 6, 7, 9, 10, 11] * 4, SEP]
        positions = set(example.labels["mlm"].positions.tolist())
        chosen |= positions
        for word in ({start + at for at in word} for start in (1, 8, 15, 22) for word in ((1, 2, 3), (4, 5))):
            assert word <= positions or not word & positions
    assert len(chosen) > 20


def test_bert_pairs_continue_the_document_unless_labelled_random(space):
    text = [[VOCABULARY.index(word) for word in document.split()] for document in documents().split("\n\n")]
    spelled = [bytes(document) for document in text]
    examples = draw(space, "bert", "--short_seq_prob 0 --seq_length 200", epochs=5)
    for example in examples:
        ids, split = uncorrupted(example).tolist(), example.streams["src"].first_segment
        assert (ids[0], ids[split - 1], ids[-1]) == (CLS, SEP, SEP)
        follows = any(document == bytes(ids[1 : split - 1] + ids[split:-1]) for document in spelled)
        assert follows == (example.labels["sp"].values[0] == 0)
    assert np.mean([example.labels["sp"].values[0] for example in examples]) == pytest.approx(0.5, abs=0.08)


def test_f15_nothing_is_asked_to_predict_pad(space):
    for processor in ("lm", "mt", "gsg", "bart", "t5", "llm_sft"):
        assert all(PAD not in example.labels["lm"].values for example in draw(space, processor))


@pytest.mark.parametrize(("processor", "training"), [("prefixlm", ""), ("llm_sft", "--prefix_lm_loss")])
def test_f16_exactly_the_target_is_predicted(space, processor, training):
    example = draw(space, processor, "--seq_length 64", training=training)[0]
    line = (space.folder / "corpus.txt").read_text().splitlines()[0]
    target = json.loads(line)["output"] if processor == "llm_sft" else line.split("\t")[1]
    assert [VOCABULARY[number] for number in example.labels["lm"].values] == [*target.split(), "[SEP]"]


def test_f17_t5_source_and_target_spell_the_text_with_no_padding(space):
    lines = [line.split() for line in documents().splitlines() if line]
    for line, example in zip(lines, draw(space, "t5", "--span_masking"), strict=True):
        target, restored = example.labels["lm"].values.tolist(), []
        for number in example.streams["src"].ids.tolist():
            restored += target[target.index(number) + 1 : target.index(number + 1)] if number >= SENTINEL else [number]
        assert [VOCABULARY[number] for number in restored] == ["[CLS]", *line, "[SEP]"]


def test_f17_t5_names_the_missing_sentinel(space):
    space.write("vocab.txt", "\n".join(VOCABULARY[:SENTINEL]))
    space.write("corpus.txt", documents())
    assert "<extra_id_0>" in space.error(
        "preprocess --corpus_path corpus.txt --vocab_path vocab.txt --data_processor t5"
    )
    assert not (space.folder / "dataset.pt").exists()


def test_bart_collapses_runs_of_masks(space):
    sources = [example.streams["src"].ids == MASK for example in draw(space, "bart", "--span_masking")]
    assert any(masks.any() for masks in sources)
    assert not any((masks[1:] & masks[:-1]).any() for masks in sources)


@pytest.mark.parametrize(
    ("processor", "flags", "cause"),
    [
        ("lm", "--config_path gpt2/tiny --mask fully_visible", "--mask causal"),
        ("lm", "--config_path bert/tiny", "--target lm"),
        ("mt", "--config_path gpt2/tiny", "needs a model with a decoder"),
        ("bilm", "--config_path rnn/tiny --target bilm", "bilstm"),
        ("mlm", "--config_path bert/tiny --data_processor bert", "was made with data_processor mlm"),
    ],
)
def test_a_model_that_cannot_learn_the_objective_is_refused(space, processor, flags, cause):
    space.dataset(processor)
    assert cause in space.error(f"pretrain --output_model_path out {flags}")
