"""The small commands in scripts/."""

import json
import math

import numpy as np
import pytest
import torch

from tencentpretrain.checkpoint import read_checkpoint
from tests.support import TOPICS, VOCABULARY, Workspace, documents, table

TABLE = "embedding.word.embedding.weight"


pytestmark = pytest.mark.xdist_group("tools")  # So that `trained` is made once.


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("tools"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        space.dataset("mlm")
        rotary = {"embedding": ["word"], "rotary_position_embedding": True, "layernorm_positioning": "pre"}
        space.config(target=["mlm"], dropout=0, **rotary)
        flags = "--total_steps 400 --save_checkpoint_steps 200 --learning_rate 1e-3 --batch_size 64"
        flags += " --valid_dataset_path dataset.pt"
        space.run(f"pretrain --config_path config.json --output_model_path out {flags}")
    return space


@pytest.fixture
def space(space, trained):
    for name in ("out-200", "out-400", "vocab.txt", "config.json", "corpus.txt", "dataset.pt"):
        space.write(name, (trained.folder / name).read_bytes())
    torch.save(dict(space.weights("out-400")), "bare.bin")  # As the original would have saved it.
    return space


def test_evaluate_repeats_the_validation_of_training(space, trained):
    expected = trained.metrics("out", "valid")[-1]
    bare = "bare.bin --config_path config.json --vocab_path vocab.txt"
    for flags in (
        "out-400 --dataset_path dataset.pt",
        "out-400 --corpus_path corpus.txt",
        f"{bare} --test_path corpus.txt",
    ):
        scores = json.loads(space.run(f"evaluate --load_model_path {flags}").out)
        assert [scores[key] for key in ("loss", "acc")] == pytest.approx([expected["loss"], expected["acc"]])
        assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert "no lm head" in space.error(
        "evaluate --load_model_path out-400 --corpus_path corpus.txt --data_processor lm"
    )


def test_evaluate_scores_a_classifier_as_fine_tuning_did(space):
    space.write("table.tsv", table(labels=("colour", "animal")))
    flags = "--train_path table.tsv --dev_path table.tsv --output_model_path tuned --epochs_num 1"
    space.run(f"finetune classifier --pretrained_model_path out-400 {flags}")
    scores = json.loads(space.run("evaluate --load_model_path tuned --test_path table.tsv").out)
    assert scores["loss"] == pytest.approx(space.metrics("tuned", "dev")[0]["loss"], abs=1e-6)


def test_cloze_test(space):
    space.write("lines.txt", "red [MASK] blue pink .\n\ncat dog fox owl bee ant\n")
    space.run("cloze_test --load_model_path out-400 --test_path lines.txt --prediction_path p --topn 2")
    asked, hidden, _ = (space.folder / "p").read_text().split("\n\n")
    assert asked.startswith("red [MASK] blue pink .\nPredicted answer: green ")
    sentence, predicted, correct = hidden.split("\n")
    assert sentence.replace("[MASK]", correct.removeprefix("Correct answer: ")) == "cat dog fox owl bee ant"
    assert len(predicted.split()) == 4
    cloze = "cloze_test --load_model_path out-400 --test_path lines.txt --vocab_path vocab.txt --prediction_path"
    assert "also an input" in space.error(f"{cloze} vocab.txt")
    space.write("lines.txt", "red\n[MASK] green [MASK]")
    assert "lines.txt:2" in space.error(f"{cloze} p")


def test_features_do_not_depend_on_the_batch_and_can_be_whitened(space):
    extract = "extract_features --load_model_path out-400 --test_path corpus.txt --pooling mean --prediction_path"
    for name, flags in {"plain": "", "single": "--batch_size 1", "white": "--whitening_size 4"}.items():
        space.run(f"{extract} {name} {flags}")
    plain = space.weights("plain")
    assert plain.shape == (len(documents().split("\n")) - 60, 32)
    torch.testing.assert_close(space.weights("single"), plain)
    variances, axes = np.linalg.eigh(np.cov(plain.numpy().T))
    expected = (plain - plain.mean(0)).numpy() @ axes[:, :-5:-1] / np.sqrt(variances[:-5:-1])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(space.weights("white").abs(), abs(expected), atol=1e-3)


def test_the_word_table_as_word2vec_text(space):
    space.run("extract_embeddings --load_model_path bare.bin --vocab_path vocab.txt --word_embedding_path vectors.txt")
    header, *rows = (line.split() for line in (space.folder / "vectors.txt").read_text().splitlines())
    assert header == [str(len(VOCABULARY)), "32"]
    assert [row[0] for row in rows] == VOCABULARY
    assert torch.equal(torch.tensor([list(map(float, row[1:])) for row in rows]), space.weights("out-400")[TABLE])


def test_nearest_words(space):
    space.write("words.txt", "red\nzebra\n")
    result = space.run("topn_words_indep --load_model_path out-400 --test_path words.txt --topn 1")
    vectors = torch.nn.functional.normalize(space.weights("out-400")[TABLE])
    cosines, ids = (vectors @ vectors[VOCABULARY.index("red")]).topk(2)
    assert result.out == f"Target word: red\n{VOCABULARY[ids[1]]}\t{cosines[1]:.4f}\n\n"
    assert "words.txt:2: 'zebra'" in result.log


def test_nearest_words_in_context(space):
    weights = space.weights("out-400")
    weights[TABLE][VOCABULARY.index("hen")] = weights[TABLE][VOCABULARY.index("green")]
    torch.save(weights, "twins.bin")
    space.write("words.txt", "green\tred green blue\n")
    space.write("candidates.txt", "\n".join(TOPICS[0] + TOPICS[1]))
    lines = space.run(
        "topn_words_dep --load_model_path twins.bin --test_path words.txt --cand_vocab_path candidates.txt --topn 3"
    ).out
    assert lines.startswith("Target word: green\nhen\t1.0000\n")
    assert len(lines.split("\n")) == 6


def test_a_model_moves_to_another_vocabulary(space):
    tokens = [*VOCABULARY[:5], "zebra", *reversed(VOCABULARY[5:-3])]
    space.write("new.txt", "\n".join(tokens))
    counts = space.run("diff_vocab --vocab_1 vocab.txt --vocab_2 new.txt").out.splitlines()
    assert [int(line.split(": ")[1]) for line in counts] == [30, 28, 3, 1, 27]
    vocabularies = "--old_vocab_path vocab.txt --new_vocab_path new.txt"
    space.run(f"dynamic_vocab_adapter --old_model_path out-400 {vocabularies} --new_model_path moved")
    old, new = space.weights("out-400"), space.weights("moved")
    for name in (TABLE, "target.mlm.linear_2.weight", "target.mlm.linear_2.bias"):
        assert len(new[name]) == len(tokens)
        assert torch.equal(new[name][tokens.index("fox")], old[name][VOCABULARY.index("fox")])
    assert 0.01 < new[TABLE][5].std() < 0.03
    space.write("lines.txt", "red [MASK] blue pink .\n")
    assert (
        "differs" not in space.run("cloze_test --load_model_path moved --test_path lines.txt --prediction_path p").log
    )
    assert "answer: green" in (space.folder / "p").read_text()


def test_averaging(space):
    space.run("average_models --model_list_path out-200 out-400 --output_model_path mean")
    first, second, mean = map(space.weights, ("out-200", "out-400", "mean"))
    torch.testing.assert_close(dict(mean), {name: (first[name] + second[name]) / 2 for name in first})
    assert read_checkpoint("mean").about == read_checkpoint("out-200").about
    torch.save({name: first[name] for name in first if name != TABLE}, "other")
    assert TABLE in space.error("average_models --model_list_path out-200 other --output_model_path mean")
    first._metadata["tencentpretrain"]["config"]["heads_num"] = 2
    torch.save(first, "other")
    assert "heads_num" in space.error("average_models --model_list_path out-200 other --output_model_path mean")


def test_shards_hold_the_whole_checkpoint(space):
    space.run("convert_model_into_blocks --input_model_path out-400 --output_model_path blocks --block_size 0")
    whole, sharded = read_checkpoint("out-400"), read_checkpoint("blocks")
    assert len(list(space.folder.glob("blocks/tencentpretrain_model-*.bin"))) == len(whole.tensors)
    torch.testing.assert_close(sharded.tensors, whole.tensors, atol=0, rtol=0)
    assert sharded.about == whole.about


def test_old_names_are_rewritten(space):
    weights = space.weights("bare.bin")
    torch.save(
        {
            name.replace("word.embedding", "word_embedding").replace("mlm.lin", "mlm_lin"): weights[name]
            for name in weights
        },
        "old",
    )
    space.run("convert_tencentpretrain_from_old_to_new --input_model_path old --output_model_path new")
    space.assert_same_weights("new", "bare.bin")
