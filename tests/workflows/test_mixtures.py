"""Several datasets in one run: their shares, their scores, and resuming."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.data.mixture import MixedOrder, whole_weights
from tencentpretrain.trainer import str2dataloader
from tests.data.test_megatron_files import TOY, write_pair
from tests.support import VOCABULARY, documents, plain, plan_for, table, untimed

TRAIN = "pretrain --config_path config.json --batch_size 4 --learning_rate 1e-3 --total_steps 9 --split 8,2"
MIXED = f"{TRAIN} --dataset_path a.pt b.pt --dataset_weights 0.7 0.3"


def make(space, name, text, flags="--data_processor lm"):
    space.write("text.txt", text)
    space.run(f"preprocess --corpus_path text.txt --vocab_path vocab.txt --seq_length 32 --dataset_path {name} {flags}")


@pytest.fixture
def two(space):
    space.vocabulary()
    space.config_for("lm", dropout=0)
    make(space, "a.pt", documents(10))
    make(space, "b.pt", documents(20, seed=1))
    return space


def order_of(sizes, weights):
    return MixedOrder(sum(sizes), 8, 7, sizes=sizes, weights=weights, taken=[0] * len(sizes))


def sources_of(order, draws):
    return np.searchsorted(np.cumsum(order.sizes), [draw.example for draw in draws], "right")


@given(st.lists(st.floats(0, 100), min_size=2, max_size=40).filter(any), st.integers(0, 10**15))
def test_any_thousand_examples_hold_the_shares(weights, start):
    order = order_of([50] * len(weights), whole_weights(weights))
    counts = np.bincount(sources_of(order, order.between(start, start + 1000)), minlength=len(weights))
    assert counts / 1000 == pytest.approx(np.array(weights) / sum(weights), abs=0.003)
    assert not counts[np.array(weights) == 0].any()
    assert np.array_equal(counts, np.subtract(order.taken_before(start + 1000), order.taken_before(start)))


@given(st.lists(st.integers(0, 300), min_size=2, max_size=6).filter(any))
def test_shards_give_every_example_once_in_each_epoch(sizes):
    order, total = order_of(sizes, sizes), sum(sizes)
    for epoch in (0, 3):
        assert sorted(order.between(epoch * total, (epoch + 1) * total)) == [(epoch, at) for at in range(total)]


def test_every_spelling_gives_the_same_order_and_the_seed_another(two):
    def draws(flags):
        return plan_for(f"--config_path config.json {flags}").order.between(0, 1000)

    expected = draws("--dataset_path a.pt b.pt --dataset_weights 0.7 0.3")
    size_of_a = len(plan_for("--config_path config.json --data-path a.pt").loaders["train"])
    assert sum(draw.example < size_of_a for draw in expected) == 700
    assert draws("--data-path 70 a.pt 30 b.pt") == expected != draws("--data-path 70 a.pt 30 b.pt --seed 1")
    assert draws("--data-path 1.0 a.pt") == draws("--dataset_path a.pt")
    shutil.copy("a.pt", "1")
    shutil.copy("b.pt", "2")
    assert draws("--dataset_path 1 2") == draws("--dataset_path a.pt b.pt")


def test_the_api_takes_lists(two):
    two.run(f"{MIXED} --output_model_path typed")
    flags = {"config_path": "config.json", "batch_size": 4, "learning_rate": 1e-3, "total_steps": 9, "split": "8,2"}
    paths = [two.folder / "a.pt", "b.pt"]
    for data in ({"dataset_path": paths, "dataset_weights": [7, 3]}, {"data_path": [0.7, "a.pt", 0.3, "b.pt"]}):
        rows = tencentpretrain.pretrain(**flags, **data, output_model_path="called", overwrite=True)
        assert untimed(rows) == untimed(two.metrics("typed"))


def test_each_dataset_is_scored_as_if_alone(two):
    log = two.run(f"{MIXED} --output_model_path out").log
    first = two.metrics("out", "valid")[0]
    assert f"loss_a: {first['loss_a']:.4f}| loss_b: {first['loss_b']:.4f}" in log
    for name in "ab":
        two.run(f"{TRAIN} --dataset_path {name}.pt --output_model_path {name} --total_steps 1")
        assert two.metrics(name, "valid")[0]["loss"] == first[f"loss_{name}"]
    both, a, b = (
        json.loads(two.run(f"evaluate --load_model_path out-9 --dataset_path {paths}").out)
        for paths in ("a.pt b.pt", "a.pt", "b.pt")
    )
    assert (both["loss_a"], both["loss_b"], both["labels"]) == (a["loss"], b["loss"], a["labels"] + b["labels"])
    assert both["loss"] == pytest.approx((a["loss"] * a["labels"] + b["loss"] * b["labels"]) / both["labels"])
    two.run("report out --output_path report.html")
    assert "<figcaption>loss_b</figcaption>" in (two.folder / "report.html").read_text()


def test_names_that_would_clash_stay_apart(space):
    space.dataset("bert", name="mlm.pt")
    space.config()
    make(space, "en/train.pt", documents(10), "")
    make(space, "zh/train.pt", documents(10, seed=1), "")
    space.run(f"{TRAIN} --total_steps 1 --dataset_path mlm.pt en/train.pt zh/train.pt --output_model_path out")
    row = space.metrics("out", "valid")[0]
    assert row["loss"] == pytest.approx(row["loss_mlm"] + row["loss_sp"])
    assert len({row[f"loss_{name}"] for name in ("mlm", "mlm_data", "en/train.pt", "zh/train.pt")}) == 4


def test_the_log_and_a_dry_run_give_the_epochs(two):
    sizes = plan_for("--config_path config.json --split 8,2 --data-path a.pt b.pt").order.sizes
    train = f"{MIXED} --output_model_path out --total_steps 500 --accumulation_steps 2"
    for text in (two.run(f"{train} --dry_run").out, two.run(f"{train} --stop_at_step 2").log):
        assert f"a.pt: 70% of the examples, {1400 / sizes[0]:.2f} epochs" in text
        assert f"b.pt: 30% of the examples, {600 / sizes[1]:.2f} epochs" in text


@pytest.mark.parametrize("flags", ["", "--batch_tokens 40"])
def test_it_resumes_exactly_also_after_a_change_of_weights(two, flags):
    two.run(f"{MIXED} {flags} --output_model_path whole")
    two.run(f"{MIXED} {flags} --output_model_path parts --stop_at_step 3")
    branch = "pretrain --resume_from_checkpoint parts.state --output_model_path"
    log = two.run(f"{branch} annealed --dataset_weights 1 9").log
    assert "were 70% 30% and are now 10% 90%" in log
    two.run(f"{branch} broken --data-path 0.1 a.pt 0.9 b.pt --stop_at_step 5")
    for name in ("parts", "broken"):
        assert "are now" not in two.run(f"pretrain --output_model_path {name} --resume").log
    two.assert_same_weights("whole-9", "parts-9")
    two.assert_same_weights("annealed-9", "broken-9")
    assert untimed(two.metrics("whole")) == untimed(two.metrics("parts")) != untimed(two.metrics("annealed"))


def test_under_new_weights_each_dataset_goes_on_where_it_stood(two):
    two.run(f"{TRAIN} --dataset_path a.pt b.pt --output_model_path out --stop_at_step 5")
    before = plan_for("--resume_from_checkpoint out.state").order
    after = plan_for("--resume_from_checkpoint out.state --dataset_weights 1 0").order
    draws = before.between(0, 20) + after.between(20, 120)
    assert Counter(sources_of(after, draws[20:])) == {0: 100}
    of_a = [draw for draw in draws if draw.example < before.sizes[0]]
    assert of_a == [draw for draw in before.between(0, 1000) if draw.example < before.sizes[0]][: len(of_a)]
    resumed = "pretrain --output_model_path out --resume --dataset_path"
    assert "another dataset" in two.error(f"{resumed} b.pt a.pt")


@pytest.mark.parametrize("processor", str2dataloader)
def test_every_objective_mixes(space, processor):
    shutil.copy(space.dataset(processor, name="a.pt"), "b.pt")
    space.config_for(processor)
    space.run(f"{MIXED} --total_steps 1 --split 19,1 --batch_size 8 --output_model_path out")
    row = space.metrics("out", "valid")[-1]
    assert row["loss_a"] == row["loss_b"] == pytest.approx(row["loss"])


def test_labels_go_by_name_across_shards(space):
    space.vocabulary()
    space.config_for("cls")
    make(space, "a.pt", table(4, labels=("z", "y")), "--data_processor cls")
    make(space, "b.pt", table(4, labels=("x", "z")), "--data_processor cls")
    plan = plan_for("--config_path config.json --dataset_path a.pt b.pt")
    numbers = [plan.loaders["train"].example(at, None).labels["cls"].values[0] for at in range(8)]
    assert [plan.recipe.labels.names[number] for number in numbers] == list("zyzyxzxz")


def test_blocks_with_the_same_number_in_two_datasets_are_different_blocks(space):
    shutil.copy(space.dataset("ict", name="a.pt"), "b.pt")
    space.config_for("ict")
    loader = plan_for("--config_path config.json --dataset_path a.pt b.pt").loaders["train"]
    examples = (loader.example(at, np.random.default_rng(0)) for at in range(len(loader)))
    groups = {example.labels["wanted_keys"].values[0] for example in examples}
    assert len(groups) == len(loader)


def test_megatrons_files_mix_with_ours(two):
    two.dataset("lm")
    write_pair(two, "toy", TOY)
    theirs, ours = (
        plan_for("--config_path config.json --data-path 1 toy 2 dataset.pt").loaders["train"].sources.values()
    )
    assert [plain(theirs.example(at, None)) for at in range(len(theirs))] == [
        plain(ours.example(at, None)) for at in range(len(ours))
    ]


def test_a_tiny_shard_is_trained_on_whole(two):
    make(two, "last.pt", "red green blue\n")
    log = two.run(f"{TRAIN} --dataset_path a.pt last.pt --output_model_path out").log
    assert "last.pt: has too few documents to split" in log
    assert [name for name in two.metrics("out", "valid")[0] if name.startswith("loss_")] == ["loss_a"]


@pytest.mark.parametrize(
    ("made_with", "flags", "causes"),
    [
        ("--vocab_path other.txt", "a.pt c.pt", ["tokenizers of a.pt and c.pt differ"]),
        ("--data_processor mlm", "a.pt c.pt", ["c.pt", "data_processor mlm", "a.pt with lm"]),
        ("--seq_length 16", "a.pt c.pt", ["c.pt", "seq_length 16", "a.pt with 32"]),
        ("--full_sentences --seq_length 32", "1 a.pt 1 c.pt", ["c.pt", "no example"]),
        ("", "a.pt b.pt --dataset_weights 0 0", ["a.pt b.pt", "zero"]),
        ("", "0 a.pt", ["a.pt", "zero"]),
        ("", "a.pt b.pt --dataset_weights 1 -1", ["dataset_weights", "-1"]),
        ("", "a.pt b.pt --dataset_weights 1 nan", ["dataset_weights", "nan"]),
        ("", "1 a.pt inf b.pt", ["--dataset_path 1 a.pt inf b.pt", "inf"]),
        ("", "a.pt b.pt --dataset_weights 1", ["--dataset_weights 1.0", "a.pt b.pt"]),
        ("", "1 a.pt b.pt", ["a weight before each"]),
        ("", "1 a.pt 1 b.pt --dataset_weights 1 2", ["both give weights"]),
        ("", "a.pt ./a.pt", ["a.pt", "twice"]),
    ],
)
def test_a_bad_mixture_gets_one_line(two, made_with, flags, causes):
    two.write("other.txt", "\n".join(reversed(VOCABULARY)) + "\n")
    make(two, "c.pt", "red green\nblue pink\n", f"--data_processor lm {made_with}")
    error = two.error(f"{TRAIN} --output_model_path out --dataset_path {flags}")
    assert all(cause in error for cause in causes), error
