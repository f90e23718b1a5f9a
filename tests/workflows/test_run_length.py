"""A run's length in steps, epochs or tokens, and the time that it has left."""

import itertools
import logging
import re

import pytest

from tencentpretrain.training import time_left
from tests.support import plan_for

FLAGS = "--config_path config.json --batch_size 8 --learning_rate 1e-3"
OUT = f"pretrain {FLAGS} --output_model_path out"


@pytest.fixture
def examples(space):
    space.dataset("lm")
    space.config_for("lm", dropout=0, layers_num=1)
    return len(plan_for(FLAGS).loaders["train"])


@pytest.mark.parametrize(
    ("flags", "batch", "steps"),
    [("", 8, 1), ("--accumulation_steps 3", 24, 3), ("--world_size 2 --gpu_ranks 0 1", 16, 1)],
)
def test_epochs_become_whole_updates(examples, flags, batch, steps):
    for epochs in (1e-9, 0.5, 3):
        updates = plan_for(f"{FLAGS} {flags} --epochs_num {epochs}").config.total_steps / steps
        assert updates.is_integer() and (updates - 1) * batch < epochs * examples <= updates * batch


def test_an_epoch_of_a_mixture_leaves_out_what_has_no_weight(space, examples):
    space.dataset("lm", name="other.pt")
    one = f"{FLAGS} --batch_size 1 --epochs_num 1 --dataset_path dataset.pt other.pt"
    assert plan_for(one).config.total_steps == 2 * examples
    assert plan_for(f"{one} --dataset_weights 1 0").config.total_steps == examples


@pytest.mark.parametrize("flags", ["--batch_size 32", "--batch_tokens 100 --accumulation_steps 2"])
def test_uneven_rows_end_near_what_was_asked(space, examples, flags):
    space.run(f"{OUT} {flags} --total_tokens 4e3")
    assert 3960 <= space.metrics("out")[-1]["tokens"] <= 4000 + 32 * 10
    space.run(f"{OUT} {flags} --epochs_num 1 --overwrite")
    assert examples - 4 <= space.weights("out.state/state.pt")["progress"]["examples"] <= examples + 32


def test_full_rows_give_the_tokens_exactly(space, examples):
    space.dataset("lm", "--full_sentences")
    space.run(f"{OUT} --total_tokens {3 * 8 * 32}")
    assert [(row["step"], row["tokens"]) for row in space.metrics("out")] == [(3, 3 * 8 * 32)]


@pytest.mark.parametrize("length", ["--epochs_num 0.12", "--total_tokens 280"])
def test_a_resumed_run_keeps_its_length(space, examples, length):
    space.config_for("lm", dropout=0, layers_num=1, total_steps=99)
    space.run(f"pretrain {FLAGS} {length} --output_model_path whole")
    steps = space.metrics("whole")[-1]["step"]
    space.run(f"{OUT} {length} --stop_at_step 1")
    assert (
        plan_for("--resume_from_checkpoint out.state --batch_size 4 --accumulation_steps 2").config.total_steps
        == 2 * steps
    )
    log = space.run(f"{OUT} {length} --resume --stop_at_step 2").log
    log += space.run("pretrain --output_model_path out --resume").log
    assert "WARNING" not in log
    space.assert_same_weights(f"whole-{steps}", f"out-{steps}")


def test_a_resumed_run_takes_another_length_in_any_measure(space, examples):
    space.run(f"{OUT} --total_steps 2")
    resume = "pretrain --output_model_path out --resume"
    assert "replaces the saved run's 2 steps" in space.run(f"{resume} --epochs_num {32 / examples}").log
    assert "Nothing to do" in space.run(f"{resume} --total_tokens 5").log
    space.run(f"{resume} --total_steps 6 --stop_at_step 5")
    space.run(resume)
    assert [row["step"] for row in space.metrics("out")] == [2, 4, 6]


def test_one_measure_counts(space, examples):
    assert "each set the run's length" in space.error(f"{OUT} --total_steps 5 --epochs_num 1")
    assert "total_tokens must be above 0" in space.error(f"{OUT} --total_tokens 0")
    space.config_for("lm", total_steps=2, epochs_num=0)  # A config may serve fine-tuning too.
    assert "config key epochs_num is needless" in space.run(OUT).log
    assert space.metrics("out")[-1]["step"] == 2


def test_many_epochs_get_a_warning(space, examples):
    assert "WARNING" not in space.run(f"{OUT} --dry_run --epochs_num 10 --batch_size 100").log
    assert re.search(r"WARNING.*dataset.pt.* 11\.0 epochs", space.run(f"{OUT} --epochs_num 11 --stop_at_step 1").log)


def test_the_log_shows_the_time_left(space, examples):
    log = space.run(f"{OUT} --total_steps 50 --stop_at_step 6 --report_steps 2").log
    assert re.search(r" 2/ +50 steps.*\n.*About \d+s left until step 6\n", log)


def test_the_time_left_goes_by_the_pace_after_the_first_update(monkeypatch, caplog):
    clock = itertools.count(500, 25)
    monkeypatch.setattr(time_left, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(time_left, "logger", logging.getLogger("time_left"))
    left = time_left.TimeLeft(1300)
    with caplog.at_level(logging.INFO, "time_left"):
        for step in range(1002, 1014, 2):
            left.note(step, may_log=True)
    assert caplog.messages == ["About 1h 01m left until step 1300", "About 1h 00m left until step 1300"]
    assert list(map(time_left.spell_duration, (0.4, 65, 90_000))) == ["0s", "1m 05s", "1d 1h"]
