"""Commands that read a text per line say what else a file looks like, and lose no backslash."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tencentpretrain.inference.text_generator import TextGenerator
from tencentpretrain.tools.generate import escape, unescape

FILES = "--load_model_path lm-1 --prediction_path out --test_path"


@pytest.fixture
def space(space):
    space.dataset("lm")
    space.config_for("lm")
    space.run("pretrain --config_path config.json --output_model_path lm --total_steps 1 --batch_size 2")
    return space


@given(st.text("\\n\na ", max_size=12))
def test_an_escaped_text_is_one_line_and_reads_back(text):
    assert "\n" not in escape(text)
    assert unescape(escape(text)) == text


def test_a_prompt_and_a_text_can_hold_a_backslash_and_an_n(space):
    lines = [r"x \\neq y", r"a\nb \alpha \\ c"]
    space.write("prompts.txt", "\n".join(lines))
    with mock.patch.object(TextGenerator, "write", side_effect=lambda prompts, _: dict(prompts).values()) as write:
        assert r"prompts.txt:2: \n stands for a line end" in space.run(f"generate_lm {FILES} prompts.txt").log
    assert [prompt for _, prompt in write.call_args.args[0]] == [r"x \neq y", "a\nb \\alpha \\\\ c"]
    assert (space.folder / "out").read_text().splitlines() == [lines[0], lines[0], lines[1], lines[1]]


def test_records_do_not_pass_for_texts_unseen(space):
    kinds = {
        "list": ('[\n"red",\n"cat"\n]', "JSON"),
        "records": ('{"text": "red"}\n', "JSON"),
        "rows": ("id,text\n1,red\n2,cat\n", "a table"),
        "column.csv": ("text\nred\n", "a table"),
        "prose": ("red green pink, blue\ncat dog, fox\nowl bee, ant\n", None),
    }
    for name, (content, kind) in kinds.items():
        space.write(name, content)
        for command in ("extract_features --pooling mean", "generate_lm --max_new_tokens 1"):
            log = space.run(f"{command} {FILES} {name}").log
            assert f"{name}: looks like {kind}" in log if kind else "looks like" not in log
