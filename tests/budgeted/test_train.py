"""`train`: a corpus and a budget in, a model out."""

import json
import math
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tencentpretrain
from tencentpretrain.budgeted import planner, rule, sizing
from tencentpretrain.budgeted.text import survey
from tencentpretrain.config import groups
from tencentpretrain.config.budget import Budget, parse_budget
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.store import Dataset
from tencentpretrain.errors import InputError
from tencentpretrain.training.pace import Pace
from tests.support import documents

TRAIN = "train --corpus_path corpus.txt --output_model_path out/m"
SHORT = f"{TRAIN} --budget 20K"


@pytest.fixture(autouse=True)
def corpus(space):
    space.write("corpus.txt", documents(300))


def plan_of(space, output="out/m"):
    return json.loads((space.folder / f"{output}.plan/plan.json").read_text())["flags"]


def printed_flag(result, name):
    words = shlex.split(result.out.splitlines()[-1])
    return words[words.index(f"--{name}") + 1]


@pytest.mark.parametrize(("kind", "model_type"), [("gpt", "qwen3"), ("bert", "modernbert")])
def test_the_printed_commands_make_the_same_model_and_the_export_scores_alike(space, kind, model_type):
    lines = space.run(f"{SHORT} --kind {kind}").out.splitlines()
    first, *_, last = space.metrics("out/m", "valid")
    assert len(lines) == 10
    assert last["loss"] < 0.6 * first["loss"]
    assert last["tokens"] == pytest.approx(20_000, rel=0.02)
    assert "Last scores" in (space.folder / "out/m.html").read_text()
    assert json.loads((space.folder / "out/m.hf/config.json").read_text())["model_type"] == model_type
    ours, exported = (
        space.run(f"evaluate --load_model_path {one} --corpus_path corpus.txt") for one in ("out/m", "out/m.hf")
    )
    assert json.loads(exported.out) == pytest.approx(json.loads(ours.out), rel=1e-4)
    for line in lines[-3:]:
        space.run(line.removeprefix("tencentpretrain ").replace("out/m", "again/m"))
    space.assert_same_weights("out/m", "again/m-best")
    assert not list(space.folder.glob(".train-*"))


def test_a_resumed_run_keeps_its_plan_and_a_new_one_keeps_the_earlier_result(space):
    space.run(f"{SHORT} --stop_at_step 7")
    assert not (space.folder / "out/m").exists()
    assert "--resume continues it" in space.error(SHORT)
    assert "not made for --budget 30K" in space.error(f"{TRAIN} --budget 30K --resume")
    space.run("train --output_model_path out/m --resume --budget 0.02M --corpus_path ./corpus.txt --depth 1")
    before = {path.relative_to(space.folder / "out") for path in space.folder.glob("out/**/*") if path.is_file()}

    space.run(SHORT)
    (earlier,) = space.folder.glob("out/m.earlier-*")
    kept = {path.relative_to(earlier) for path in earlier.rglob("*") if path.is_file()}
    assert {str(path) for path in before - kept} == {"m.state/lock"}
    space.assert_same_weights("out/m", earlier / "m")


def test_a_time_budget_is_filled_at_the_rehearsed_pace(space, monkeypatch):
    rehearse = planner.rehearse
    monkeypatch.setattr(sizing, "guess_tokens_per_second", lambda *_: 10.0)
    monkeypatch.setattr(planner, "rehearse", lambda *given: rehearse(*given) and Pace(100.0, 50.0))
    result = space.run(f"{TRAIN} --budget 2h --dry_run")
    assert 0.9 * 72 < int(printed_flag(result, "total_steps")) < 72
    assert float(re.search(r"about (\d+) min", result.out)[1]) == pytest.approx(120, abs=1)
    assert sorted(path.name for path in space.folder.iterdir()) == ["corpus.txt"]
    least = space.error(f"{TRAIN} --budget 10m").rpartition("give at least ")[2]
    assert parse_budget(least).seconds > 100 * rule.LEAST_UPDATES


def test_little_text_gets_a_small_model_and_few_epochs(space):
    result = space.run(f"{TRAIN} --budget 2B --dry_run")
    assert int(printed_flag(result, "layers_num")) <= 2
    assert float(re.search(r"epochs: +([\d.]+)", result.out)[1]) == pytest.approx(rule.MOST_EPOCHS["gpt"], rel=0.01)
    assert "more text would help" in result.out


def test_flags_override_choices_and_a_model_is_continued(space):
    own = "--depth 2 --vocab_size 280 --seq_length 24 --batch_size 5 --learning_rate 0.003 --total_steps 9"
    log = space.run(f"{SHORT} {own} --muon_momentum 0.9 --dup_factor 2").log
    assert re.findall(r"(\S+) (?:is|are) needless", log) == ["--dup_factor"]
    flags = plan_of(space)
    assert (flags["layers_num"], flags["batch_size"], flags["learning_rate"]) == (2, 5, 0.003)
    assert space.metrics("out/m")[-1]["tokens"] == 9 * 5 * 24
    assert json.loads((space.folder / "out/m.hf/config.json").read_text())["vocab_size"] == 280

    texts = documents(300).split("\n\n")
    rows = tencentpretrain.train(
        corpus_path=texts, budget="20K", pretrained_model_path="out/m", output_model_path="more"
    )
    first, *_, last = (row["bpb"] for row in rows if row["split"] == "valid")
    assert last < first < space.metrics("out/m", "valid")[0]["bpb"]
    assert not (space.folder / "more.plan/tokenizer.json").exists()
    continued = f"{TRAIN}2 --budget 20K --pretrained_model_path out/m"
    assert "contradict" in space.error(f"{continued} --kind bert")
    assert "--depth cannot change" in space.error(f"{continued} --depth 3")
    assert "is also an input" in space.error(f"{SHORT} --pretrained_model_path out/m")


def test_the_recipe_follows_a_given_length_and_width(space):
    def choices(flags):
        result = space.run(f"{TRAIN} --dry_run {flags}")
        return [printed_flag(result, name) for name in ("weight_decay", "batch_size", "learning_rate")]

    *of_the_length, rate = choices("--budget 20K --total_tokens 100000 --depth 1 --hidden_size 128")
    assert of_the_length == choices("--budget 100K --depth 1")[:2]
    assert float(rate) == rule.muon_recipe("gpt", 128, 1e5, 1)["learning_rate"]


def test_a_split_model_gets_a_depth_that_can_be_split(space, monkeypatch):
    monkeypatch.setattr(planner.Planner, "_rehearse", lambda *_: Pace(1.0, 1.0))
    split = "--world_size 4 --pipeline_model_parallel_size 2 --tensor_model_parallel_size 2"
    result = space.run(f"{SHORT} {split} --dry_run")
    assert [printed_flag(result, name) for name in ("layers_num", "heads_num", "accumulation_steps")] == ["3", "4", "2"]


def test_large_shards_of_lines_are_not_taken_for_documents(space):
    for number in range(20):
        space.write(f"shards/{number}.txt", ("red green blue " * 100 + "\n") * 2600)
    flags = {"corpus_path": "shards", "budget": "100K", "output_model_path": "m"}
    assert "file_as_document" not in survey(Settings(groups.TRAIN, flags), parse_budget("100K")).flags


def test_a_model_that_cannot_be_exported_is_known_before_training(space):
    log = space.run(f"{SHORT} --config_path fast/gpt_tiny --total_steps 2").log
    assert log.index("out/m.hf will not be written") < log.index("Training a model")
    assert (space.folder / "out/m").is_file()


def test_a_folder_of_code_is_read_file_by_file(space):
    for number, text in enumerate(documents(300).split("\n\n")):
        space.write(f"code/{number}.py", text)
    for corpus in ("code", "code/*.py"):
        result = space.run(f"train --corpus_path {corpus} --output_model_path m --budget 20K --dry_run")
        assert result.out.count("--file_as_document") == 2
        assert "each file is a text" in result.out
    assert "is inside the corpus" in space.error("train --corpus_path code --output_model_path code/m --budget 20K")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--budget 5s", "at least 20s"),
        ("--budget 1K", "at least 20K"),
        ("--budget 500", "must be a time"),
        ("--budget 1h5M", "must be a time"),
        ("--budget 5m --corpus_path small.txt", "at least 20,000 bytes in 10 texts"),
        ("--budget 5m --dataset_path d.pt", "makes its dataset"),
        ("--budget 5m --dry_run --device_memory 8", "pretrain --dry_run suggests"),
        ("--budget 5m --data_processor t5", "pretrain has the others"),
        ("--budget 5m --tokenizer char", "needs --vocab_path"),
        ("--budget 5m --world_size 4 --gpu_ranks 0 1", "on one machine"),
    ],
)
def test_refusals_leave_nothing(space, flags, cause):
    space.write("small.txt", documents(5))
    assert cause in space.error(f"{TRAIN} {flags}")
    assert sorted(path.name for path in space.folder.iterdir()) == ["corpus.txt", "small.txt"]


def test_budgets():
    assert [parse_budget(text).seconds for text in ("90s", "30m", "1h30m", "1.5 h", "1d")] == [
        90,
        1800,
        5400,
        5400,
        86400,
    ]
    assert parse_budget("500M") == Budget(tokens=5e8)
    with pytest.raises(InputError):
        parse_budget("-5m")


@given(st.floats(math.log(rule.LEAST_TOKENS), 30).map(math.exp))
def test_more_tokens_never_get_a_smaller_model_or_batch(tokens):
    size, larger = rule.size_for_tokens(tokens), rule.size_for_tokens(2 * tokens)
    assert size.depth <= larger.depth
    assert size.flags["hidden_size"] % size.flags["heads_num"] == 0
    assert rule.size_for_work(size.weights * size.best_tokens) == size
    assert rule.update_tokens(tokens) < rule.update_tokens(2 * tokens) <= 2 * tokens / rule.LEAST_UPDATES


def test_a_limit_on_text_takes_from_every_file(space):
    space.vocabulary()
    space.write("two/colours.txt", "red green\n" * 3000)
    space.write("two/pets.txt", "cat dog\n" * 1250)
    flags = "--corpus_path two --vocab_path vocab.txt --data_processor lm"
    assert "the rest is left out" in space.run(f"preprocess {flags} --max_text_bytes 2520").log
    tokens = Dataset(space.folder / "dataset.pt").tokens
    ids = tokens.read(0, len(tokens)).tolist()
    assert (ids.count(5), ids.count(13)) == (0.75 * 2520 / 9, 0.25 * 2520 / 7)
    assert "left out" not in space.run(f"preprocess {flags} --max_text_bytes 40000").log
