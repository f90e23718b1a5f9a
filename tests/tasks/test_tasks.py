"""Every fine-tuning task, and what is particular to each."""

import itertools
import json
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import tencentpretrain
from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.config import ModelConfig, TokenizerConfig
from tencentpretrain.data.example import Answers, Example, Text, collate, join
from tencentpretrain.errors import InputError
from tencentpretrain.layers.crf import Crf
from tencentpretrain.model_builder import build_model
from tencentpretrain.tasks import str2task
from tencentpretrain.tasks.ner import _windows
from tencentpretrain.tokenizers import load_tokenizer
from tests import task_cases as cases
from tests.support import DATA, TOPICS, VOCABULARY, long_except, needs_shared, untimed
from tests.task_cases import BERT, CASES, column, prepare

INFER = "--load_model_path out --test_path data --prediction_path predicted"


def predicted(space, command, flags=""):
    space.run(f"infer {command} {INFER} {flags}")
    return (space.folder / "predicted").read_text()


def as_the_originals(space, name="out"):
    """Strips what only our checkpoints say of themselves, and returns the model."""
    checkpoint = read_checkpoint(name)
    model = build_model(ModelConfig(**checkpoint.about["config"]), initialize=False).eval()
    load_weights(model, checkpoint)
    torch.save({key: tensor.clone() for key, tensor in checkpoint.tensors.items()}, f"{name}.bare")
    (space.folder / f"{name}.bare").replace(name)
    return model


@pytest.mark.parametrize(
    "name", long_except(sorted(str2task.keys() - cases.ELSEWHERE), "classifier", "ner", "cmrc", "text2text")
)
def test_it_fits_and_the_inference_script_gives_the_dev_score(space, name):
    task, case = str2task[name], CASES[name]
    space.run(f"{prepare(space, name)} --epochs_num 25 --output_model_path out")
    scores = [row[task.metric] for row in space.metrics("out", "dev")]
    assert {*task.other_metrics, "loss"} <= space.metrics("out", "dev")[0].keys()
    saved = scores[-1] if task.keeps_last else (min if task.lower_is_better else max)(scores)
    assert saved <= case.least if task.lower_is_better else saved >= case.least
    if case.rescore:
        # Rounding may break a tie between two rows of the same text, which moves a rank correlation a little.
        assert case.rescore(predicted(space, case.infer or name)) == pytest.approx(
            saved, abs=1e-4 * (name == "regression") + 1e-9
        )
    else:
        rows = [line.split("\t") for line in (space.folder / "data").read_text().splitlines()[1:]]
        vectors = [tencentpretrain.load("out").embed([row[at] for row in rows]) for at in (1, 2)]
        cosines = torch.cosine_similarity(*vectors)
        assert spearmanr(cosines, [row[0] == "1" for row in rows])[0] == pytest.approx(saved, abs=1e-3)


@pytest.mark.parametrize("name", long_except(CASES, "classifier", "classifier_mt", "simcse", "ner", "c3", "text2text"))
def test_it_resumes_exactly_and_takes_lora(space, name):
    tune = f"{prepare(space, name)} --epochs_num 2"
    space.run(f"{tune} --output_model_path base")
    space.run(f"{tune} --output_model_path parts --stop_at_step 2")
    space.run(f"finetune {name} --output_model_path parts --resume")
    space.assert_same_weights("base", "parts")
    assert untimed(space.metrics("base")) == untimed(space.metrics("parts"))

    space.run(
        f"{tune} --pretrained_model_path base --output_model_path out --use_lora --lora_targets key output up down"
    )
    adapter = space.weights("out")
    assert not any(key.startswith(("embedding", "encoder")) and "lora" not in key for key in adapter)
    assert {key.split(".")[-2] for key in adapter if "lora" in key} == {"1", "final_linear", "linear_1", "linear_2"}
    if (case := CASES[name]).rescore:
        with_adapter = predicted(space, case.infer or name)
        space.run("merge_lora --load_model_path out --output_model_path merged")
        assert predicted(space, case.infer or name, "--load_model_path merged") == with_adapter


def test_a_merged_model_gives_the_adapters_logits(space):
    tune = f"{prepare(space, 'classifier')} --epochs_num 3"
    space.dataset("bert")
    space.run("pretrain --config_path config.json --output_model_path base --total_steps 2")
    space.run(
        f"{tune} --pretrained_model_path base-2 --output_model_path adapter --use_lora --lora_alpha 5 --test_path data"
    )
    adapter, batch = read_checkpoint("adapter"), collate([Example({"src": Text(join(2, 5, 13, 6, 3))}, {})])
    apart = build_model(ModelConfig(**adapter.about["config"])).eval()
    head = {
        key.replace("output_layer_", "target.classifier.linear_"): tensor for key, tensor in adapter.tensors.items()
    }
    assert not apart.load_state_dict({**space.weights("base-2"), **head}, strict=False).missing_keys
    space.run("merge_lora --pretrained_model_path base-2 --lora_pretrained_model_path adapter --output_model_path out")
    assert not torch.equal(
        *(space.weights(one)["encoder.transformer.0.self_attn.linear_layers.2.weight"] for one in ("out", "base-2"))
    )
    torch.testing.assert_close(as_the_originals(space)(batch, True), apart(batch, True), atol=1e-5, rtol=0)

    space.run("pretrain --config_path config.json --output_model_path base --total_steps 2 --seed 1")
    assert "adapts other weights" in space.error(f"infer classifier {INFER} --load_model_path adapter")
    (space.folder / "base-2").unlink()
    assert "without its base model, which was" in space.error(f"infer classifier {INFER} --load_model_path adapter")


def test_patience_stops_early_and_stays_stopped(space):
    tune = f"{prepare(space, 'classifier')} --epochs_num 40 --patience 2 --output_model_path out --test_path data"
    assert "Stopping early" in space.run(tune).log
    scores = [row["acc"] for row in space.metrics("out", "dev")]
    assert len(scores) == scores.index(1) + 3
    assert space.metrics("out", "test")[0]["acc"] == 1
    assert "Nothing to do" in space.run(f"{tune} --resume").log


def first_gradients(space, flags):
    """Of one update on the whole table: Adam's first moment is then a tenth of them."""
    space.run(
        f"finetune classifier --train_path data --dev_path data --pretrained_model_path base "
        f"--output_model_path out {flags} --dropout 0 --epochs_num 1"
    )
    return {name: 10 * state["exp_avg"] for name, state in space.optimizer_state("out").items()}


@pytest.fixture
def plainly(space):
    """A classifier, and its logits and labels on the whole table."""
    space.run(f"{prepare(space, 'classifier')} --epochs_num 1 --learning_rate 1e-4 --output_model_path base")
    space.write("bare", (space.folder / "base").read_bytes())
    model = as_the_originals(space, "bare")
    batch = collate(
        [Example({"src": Text(join(2, list(map(VOCABULARY.index, text.split())), 3))}, {}) for text in cases.TEXTS]
    )
    return model, lambda: model(batch, predict=True)["cls"], torch.tensor(cases.KINDS)


@pytest.mark.parametrize(
    ("flags", "rounds", "step", "radius"),
    [("--fgm_epsilon 0.2", 1, 0.2, 9), ("--adv_type pgd --pgd_epsilon 0.5", 3, 0.3, 0.5)],
)
def test_adversarial_training_is_the_plain_formula(space, plainly, flags, rounds, step, radius):
    model, logits, gold = plainly
    weights = dict(model.named_parameters())

    def gradients():
        return dict(
            zip(
                weights,
                torch.autograd.grad(torch.nn.functional.cross_entropy(logits(), gold), list(weights.values())),
                strict=True,
            )
        )

    clean = latest = gradients()
    starts = {name: weight.data.clone() for name, weight in weights.items() if "embedding" in name}
    for _ in range(rounds):
        for name, start in starts.items():
            push = weights[name].data - start + step * latest[name] / latest[name].norm()
            weights[name].data = start + push * min(1, radius / push.norm())
        latest = gradients()
    ours = first_gradients(space, f"--use_adv {flags} --batch_size 16 --accumulation_steps 3")
    torch.testing.assert_close(ours, {name: clean[name] + latest[name] for name in weights}, atol=1e-5, rtol=1e-3)
    space.assert_same_weights("out", "base")  # The first update's rate is 0, so the pushes must have been undone.


def test_soft_targets_are_the_plain_formula(space, plainly):
    model, logits, gold = plainly
    teacher = torch.randn(cases.ROWS, 2)
    cases.tsv(
        "label text_a logits",
        zip(cases.KINDS, cases.TEXTS, (f"{one} {other}" for one, other in teacher.tolist()), strict=True),
    )(space)
    (
        0.3 * torch.nn.functional.mse_loss(logits(), teacher) + 0.7 * torch.nn.functional.cross_entropy(logits(), gold)
    ).backward()
    ours = first_gradients(space, "--soft_targets --soft_alpha 0.3 --batch_size 48")
    torch.testing.assert_close(
        ours, {name: weight.grad for name, weight in model.named_parameters()}, atol=1e-6, rtol=1e-4
    )


def test_cross_validation(space):
    tune = prepare(space, "classifier").replace("classifier", "classifier_cv").replace("--dev_path data", "")
    tune += " --folds_num 3 --epochs_num 10 --output_model_path cv.bin --train_features_path train.npy"
    space.run(f"{tune} --stop_at_step 9")
    assert "Acc. : 1.0000" in space.run(f"{tune} --resume").log
    space.run("infer classifier_cv --load_model_path cv.bin --test_path data --test_features_path test.npy")
    folds = [
        [
            list(map(float, cell.split()))
            for cell in column(predicted(space, "classifier", f"--load_model_path cv-fold_{at}.bin --output_prob"), 1)
        ]
        for at in range(3)
    ]
    np.testing.assert_allclose(np.load("test.npy"), np.mean(folds, axis=0), atol=1e-6)
    np.testing.assert_allclose(np.load("train.npy"), [folds[row // 17][row] for row in range(48)], atol=1e-6)


def test_a_grid_search_logs_the_best_and_keeps_no_model(space):
    tune = prepare(space, "classifier").replace("classifier", "classifier_grid") + " --output_model_path out"
    tune += " --batch_size_list 8 --learning_rate_list 0 1e-3 --epochs_num_list 1 8"
    best = "Best Acc. is: 1.0000, on configuration --batch_size 8 --learning_rate 0.001"
    log = space.run(tune).log
    assert best in log
    assert log.count("Trying") == 4
    assert [path.name for path in space.folder.glob("out*")] == ["out.grid.json"]
    again = space.run(f"{tune} --resume").log
    assert best in again
    assert "Trying" not in again
    without_tables = re.sub(r"--(train|dev)_path \S+", "", tune)
    assert best in space.run(f"{without_tables} --resume").log


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_the_crf_against_every_path(lengths):
    torch.manual_seed(sum(lengths))
    crf, scores, real = (
        Crf(3),
        torch.randn(len(lengths), max(lengths), 3),
        torch.arange(max(lengths)) < torch.tensor(lengths)[:, None],
    )
    for weight in crf.parameters():
        torch.nn.init.normal_(weight)
    tags = torch.randint(3, real.shape)
    for row, (length, loss, best) in enumerate(zip(lengths, crf(scores, real, tags), crf(scores, real), strict=True)):
        totals = {
            path: crf.start_transitions[path[0]]
            + scores[row, range(length), path].sum()
            + crf.transitions[path[:-1], path[1:]].sum()
            + crf.end_transitions[path[-1]]
            for path in itertools.product(range(3), repeat=length)
        }
        torch.testing.assert_close(
            loss, torch.stack(list(totals.values())).logsumexp(0) - totals[tuple(tags[row, :length].tolist())]
        )
        assert tuple(best[:length].tolist()) == max(totals, key=totals.get)


@given(st.lists(st.integers(1, 6), max_size=40), st.integers(6, 20))
def test_windows_fit_and_leave_no_word_out(lengths, room):
    windows = list(_windows(lengths, room))
    assert all(0 < sum(lengths[window]) <= room for window in windows)
    assert {at for window in windows for at in range(window.start, window.stop)} == set(range(len(lengths)))


@pytest.mark.parametrize("flags", ["", "--crf_target"])
def test_a_2000_token_row_gets_2000_tags(space, flags):
    tune = prepare(space, "ner")
    space.write("vocab.txt", "\n".join([*VOCABULARY, "##s"]))
    # CoNLL's columns, in BIOES, with words of two pieces.
    rng = random.Random(0)
    rows = [rng.choices([*TOPICS[0], "cats", "dog"], k=22) for _ in range(100)]
    space.write(
        "data",
        "-DOCSTART- -X- O\n\n"
        + "\n\n".join("\n".join(f"{word} NN {'O' if word in TOPICS[0] else 'S-PET'}" for word in row) for row in rows),
    )
    space.run(f"{tune} --output_model_path out {flags}")
    words = list(itertools.chain(*rows))[:2000]
    space.write("data", f"text_a\n{' '.join(words)}\ndog\n")
    assert (
        predicted(space, "ner")
        == "pred_label\n" + "".join("O " if word in TOPICS[0] else "S-PET " for word in words) + "\nS-PET \n"
    )


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("ner", "red cat\tO", "2 tokens, but 1 tags"),
        ("regression", "high\tred", "'high' is not a number"),
        ("regression", "nan\tred", "not a number"),
    ],
)
def test_a_bad_row_is_named(space, name, row, cause):
    tune = prepare(space, name)
    lines = (space.folder / "data").read_text().splitlines()
    space.write("data", "\n".join([*lines[:3], row, *lines[3:]]))
    assert re.search(f"data:4: .*{cause}", space.error(f"{tune} --output_model_path out"))


def test_an_original_tagger_keeps_its_encoding_and_its_cut(space):
    tune = prepare(space, "ner")
    space.write("labels.json", '{"O": 0, "B-C": 1}')
    assert "the tag 'I-C' is not among" in space.error(f"{tune} --label2id_path labels.json --output_model_path out")
    space.write("labels.json", '{"O": 0, "B-C": 1, "I-C": 2}')
    space.run(f"{tune} --label2id_path labels.json --output_model_path out")
    model, expected = as_the_originals(space), []
    for words in cases.WORDS:
        ids = Text(join(list(map(VOCABULARY.index, words[:6]))))
        expected.append(
            "".join(
                f"{['O', 'B-C', 'I-C', '[PAD]'][at]} "
                for at in model(collate([Example({"src": ids}, {})]), True)["ner"].argmax(1)
            )
        )
    assert column(predicted(space, "ner", f"{BERT} --label2id_path labels.json --seq_length 6")) == expected


@needs_shared
@pytest.mark.parametrize(
    "files",
    [
        {"vocab_path": "google_uncased_en_vocab.txt"},
        {"vocab_path": "huggingface_gpt2_vocab.txt", "merges_path": "huggingface_gpt2_merges.txt"},
        {"spm_model_path": "cluecorpussmall_spm.model"},
    ],
    ids=["wordpiece", "bpe", "sentencepiece"],
)
def test_spans_point_at_the_text_of_each_token(files):
    kind = "bpe" if "merges_path" in files else "bert"
    tokenizer = load_tokenizer(
        TokenizerConfig(tokenizer=kind, **{flag: DATA / "vocab" / name for flag, name in files.items()})
    )
    text = "  Zoe\u0308's un\u200bbelievable 😀 İstanbul-based 中文 1,024  dollars."
    tokens = tokenizer.encode_with_spans(text)
    assert [token.id for token in tokens] == tokenizer.encode(text)
    for word in ("based", "中文", "dollars"):
        own = [
            token for token in tokens if token.start < text.index(word) + len(word) and token.stop > text.index(word)
        ]
        assert text[own[0].start : own[-1].stop].strip() == tokenizer.decode(token.id for token in own).strip() == word


# The original's faults, by their numbers in its specification.


def test_f26_a_model_is_saved_although_the_score_stays_zero(space):
    space.run(
        f"{prepare(space, 'text2text')} --epochs_num 1 --learning_rate 0 --output_model_path out --test_path data"
    )
    assert [row["em"] for row in space.metrics("out") if row["split"] != "train"] == [0, 0]


def test_f27_labels_may_have_gaps_and_tied_answers_count_once(space):
    tune = prepare(space, "dbqa")
    cases.tsv("qid label text_a text_b", [(1, 0, ".", "."), (1, 1, ".", "."), (1, 1, ".", "."), (2, 0, ".", ".")])(
        space
    )
    space.run(f"{tune} --epochs_num 1 --batch_size 1 --output_model_path out")
    assert space.metrics("out", "dev")[0]["mrr"] == pytest.approx((1 / 2 + 1 / 2) / 2)
    space.run(f"{prepare(space, 'classifier_multi_label')} --epochs_num 1 --output_model_path out")
    assert len(space.weights("out")["output_layer_2.bias"]) == 3


def test_f27_an_entity_ends_with_its_row(space):
    tune = prepare(space, "ner")
    cases.tsv("text_a label", [("cat red", "O B-C"), ("blue cat", "I-C O")] * 20)(space)
    cases.tsv("text_a label", [("cat red", "O B-C"), ("cat cat", "I-C O")])(space, "dev")
    space.run(f"{tune} --dev_path dev --epochs_num 6 --output_model_path out")
    assert [space.metrics("out", "dev")[-1][name] for name in ("precision", "recall")] == [1, 0.5]


def test_f28_both_sides_of_a_siamese_model_get_the_embedding(space):
    space.run(f"{prepare(space, 'classifier')} --epochs_num 1 --output_model_path base")
    tune = f"{prepare(space, 'classifier_siamese')} --epochs_num 0"
    space.run(f"{tune} --pretrained_model_path base --output_model_path out --no_tie_weights")
    torch.save({key.replace("dual.", ""): tensor for key, tensor in space.weights("out").items()}, "misspelt")
    space.run(f"{tune} --pretrained_model_path misspelt --output_model_path again")
    for name, side in itertools.product(("out", "again"), (0, 1)):
        table = space.weights(name)[f"embedding.dual.embedding_{side}.word.embedding.weight"]
        assert torch.equal(table, space.weights("base")["embedding.word.embedding.weight"])


def test_f29_prompts_use_the_trained_head_under_either_name_and_print_labels(space):
    tune = prepare(space, "classifier_prompt")
    space.run(f"{tune} --epochs_num 10 --output_model_path tuned")
    torch.save(
        {key.replace("target.mlm.", "target."): tensor for key, tensor in space.weights("tuned").items()}, "bare"
    )
    space.run(f"{tune} --pretrained_model_path bare --epochs_num 0 --output_model_path out")
    assert space.metrics("out", "dev")[0]["acc"] == 1
    text = predicted(
        space,
        "classifier_prompt",
        f"{BERT} --load_model_path bare --prompt_path prompts.json --prompt_id p --output_prob",
    )
    assert column(text) == list(map(str, cases.KINDS))
    assert float(column(text, 1)[0].split()[1]) > 0.5  # The columns go by token id, and label 0 is owl, after pink.


def test_f30_short_answers_leading_spaces_long_questions_and_no_answers(space):
    tune = prepare(space, "cmrc")
    space.write("vocab.txt", "\n".join([*VOCABULARY[:5], *"abX"]))

    def squad(**more):
        passages = [
            {"context": f"{'a  b' * row}X a", "qas": [{"id": row, "question": "ab" * (2 + 20 * (row == 5)), **more}]}
            for row in range(16)
        ]
        return json.dumps({"data": [{"paragraphs": passages}]})

    space.write("data", squad(answers=[{"text": "X", "answer_start": 0}]))
    assert "Total:16,Skip:0" in space.run(f"{tune} --tokenizer char --epochs_num 12 --output_model_path out").log
    space.write("data", squad())
    assert set(json.loads(predicted(space, "cmrc")).values()) == {"X"}
    as_the_originals(space)
    assert set(json.loads(predicted(space, "cmrc", f"{BERT} --seq_length 24")).values()) == {"X"}


def test_f31_any_number_of_choices(space):
    space.run(f"{prepare(space, 'c3')} --max_choices_num 2 --epochs_num 12 --output_model_path out")
    assert {json.loads(line)["label"] for line in predicted(space, "c3").splitlines()} == set(range(5))


def test_f32_chid_takes_many_blanks_and_keeps_segment_0_for_the_originals_model(space):
    space.run(f"{prepare(space, 'chid')} --epochs_num 1 --output_model_path out")
    space.write("vocab.txt", "\n".join([*VOCABULARY[:5], *"abcdefghijklmnopqrstuvwxyz"[: len(VOCABULARY) - 5]]))
    space.write(
        "data",
        json.dumps({"candidates": ["a", "b", "c"], "content": ["d#idiom000001#e#idiom000002#", "#idiom000003#f"]}),
    )
    model, mask = as_the_originals(space), 4
    picks = json.loads(predicted(space, "chid", f"{BERT} --batch_size 2 --seq_length 10"))
    sides, logits = [([8], [9, mask]), ([8, mask, 9], []), ([], [10])], []
    for left, right in sides:
        rows = [Text(join(2, idiom, 3, left, 3, right, 3, [0] * 5)[:10], segment=0) for idiom in (5, 6, 7)]
        logits.append(model(collate([Example({"src": rows}, {"choices": Answers.of_sequence(3)})]), True)["choice"][0])
    surest = divmod(int(torch.stack(logits).argmax()), 3)
    assert sorted(picks.values()) == [0, 1, 2]
    assert list(picks.values())[surest[0]] == surest[1]


def test_f33_a_pair_has_a_real_separator_and_beams_do_not_depend_on_the_batch(space):
    tune = prepare(space, "text2text")
    # The first token is [UNK], whose id is 0 in this vocabulary.
    space.write("vocab.txt", "\n".join([VOCABULARY[1], VOCABULARY[0], *VOCABULARY[2:]]))
    rows = [("cat", "red", "green blue"), ("dog owl", "red green", "blue"), ("bee", "zebra red", "green blue")]
    cases.tsv("label text_a text_b", rows * 16)(space)
    space.run(f"{tune} --epochs_num 25 --dropout 0 --output_model_path out")
    for flags in ("--batch_size 1", "--beam_width 3 --batch_size 5"):
        assert column(predicted(space, "text2text", flags)) == [label for label, *_ in rows] * 16
    as_the_originals(space)
    assert column(predicted(space, "text2text", f"{BERT} --tgt_seq_length 4"))[1] == "dogowl"


def test_f34_features_do_not_depend_on_padding_whatever_its_id(space):
    tune = prepare(space, "classifier")
    space.write("vocab.txt", "\n".join([VOCABULARY[1], VOCABULARY[0], *VOCABULARY[2:]]))
    space.run(f"{tune} --epochs_num 1 --output_model_path out")
    space.write("lines.txt", "\n".join(cases.TEXTS[:9]))
    for size in (1, 9):
        space.run(
            f"extract_features --load_model_path out --test_path lines.txt --pooling mean "
            f"--batch_size {size} --prediction_path {size}.pt"
        )
    torch.testing.assert_close(space.weights("1.pt"), space.weights("9.pt"))


@pytest.mark.parametrize("layout", ["word\ttag\n{rows}", "{numbered}", "id token label\n\n{numbered}"])
def test_conll_with_a_header_or_numbered_words(space, layout):
    tune = f"{prepare(space, 'ner')} --epochs_num 1"
    space.run(f"{tune} --output_model_path table")
    sentences = [list(zip(*own, strict=True)) for own in zip(cases.WORDS, cases.TAGS, strict=True)]
    rows, numbered = (
        "\n".join("".join(line.format(at, *pair) for at, pair in enumerate(own, 1)) for own in sentences)
        for line in ("{1}\t{2}\n", "{0}\t{1}\t{2}\n")
    )
    space.write("data", layout.format(rows=rows, numbered=numbered))
    space.run(f"{tune} --output_model_path out")
    space.assert_same_weights("table", "out")
    assert [line.count(" ") for line in column(predicted(space, "ner"))] == list(map(len, cases.WORDS))


def test_what_only_looks_like_conll_is_refused(space):
    tune = f"{prepare(space, 'ner')} --epochs_num 1 --output_model_path out"
    space.run(tune)
    for text in ("red cat dog\nblue owl fox\n", "tokens\ttags\nred cat\tO O\n"):
        space.write("data", text)
        assert "data:1: has no header with text_a" in space.error(f"infer ner {INFER}")
    space.write("data", "text\nred\ncat dog\n")  # This is a table.
    assert [line.count(" ") for line in column(predicted(space, "ner"))] == [1, 2]
    for text, message in (("1\tred" + "\t_" * 8, "is CoNLL-U"), ("red _\ncat _", "only the tag _")):
        space.write("data", text)
        assert message in space.error(f"{tune}2")


def test_a_tagger_keeps_its_head_when_its_tags_are_listed_and_the_originals_is_warned_of(space):
    space.run(f"{prepare(space, 'ner')} --epochs_num 3 --output_model_path out")
    space.write("labels.json", '{"O": 0, "B-C": 1, "I-C": 2}')
    again = f"finetune ner {cases.FILES} --pretrained_model_path out --epochs_num 0 --output_model_path"
    space.run(f"{again} same --label2id_path labels.json")
    assert space.metrics("same", "dev")[0]["f1"] == max(row["f1"] for row in space.metrics("out", "dev"))
    as_the_originals(space)
    assert "encoded otherwise" in space.run(f"{again} other {BERT}").log
    export = f"convert_to_huggingface --input_model_path out {BERT} --target ner --output_model_path folder"
    assert "add_special_tokens=False" in space.run(export).log


def test_labels_that_could_be_misread(space):
    tune = f"{prepare(space, 'classifier_multi_label')} --epochs_num 1 --output_model_path"
    cases.tsv("label text_a", [("0;2", "red"), ("0 1", "cat"), ("[1, 3]", "dog")])(space)
    space.run(f"{tune} out")
    assert read_checkpoint("out").about["labels"] == list("0123")
    space.write("data", '{"text_a": "red", "label": [1, 0, 1]}')
    assert "data:1: has a 0 or 1 for every label" in space.error(f"{tune} hot")
    tune = f"{prepare(space, 'regression')} --output_model_path score"
    cases.tsv("label text_a", [("800.5", "red"), ("1,200", "cat")])(space)
    assert "data:3: '1,200' has a comma" in space.error(tune)


def test_cross_validation_keeps_the_place_of_a_skipped_row(space):
    space.vocabulary()
    space.config()
    cases.tsv("label text_a", [("" if row in (2, 11) else row % 2, cases.TEXTS[row]) for row in range(12)])(space)
    flags = "--folds_num 2 --epochs_num 1 --skip_bad_rows --train_features_path features.npy"
    space.run(f"finetune classifier_cv {BERT} --train_path data --output_model_path out {flags}")
    assert np.isnan(np.load("features.npy")[:, 0]).tolist() == [row in (2, 11) for row in range(12)]


@pytest.mark.parametrize("bad", [None, float("nan"), ["a", "b", "c"], ("red", "cat", "dog")])
def test_the_api_refuses_what_is_no_text(space, bad):
    space.run(f"{prepare(space, 'classifier')} --epochs_num 1 --output_model_path out")
    model = tencentpretrain.load("out")
    for ability in (model.predict, model.embed):
        with pytest.raises(InputError, match="input 1"):
            ability(["red", bad])
    with pytest.raises(InputError, match="trained without text_b"):
        model.predict([("red", "cat")])
