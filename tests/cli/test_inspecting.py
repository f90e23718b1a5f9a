"""--help, info, the report page and TensorBoard."""

import json
import pickle
import re
import subprocess
import sys
import tomllib
from html.parser import HTMLParser

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tencentpretrain import cli
from tencentpretrain.commands import COMMANDS
from tests.checkpoint.test_formats import expected as expected
from tests.support import ROOT, documents, table
from tests.task_cases import BERT

TRAIN = "pretrain --config_path config.json --total_steps 6 --report_steps 2 --split 8,2"


def help_of(capsys, line):
    with pytest.raises(SystemExit) as stop:
        cli.run(line.split())
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_help_is_short_and_can_be_searched(capsys):
    for command in COMMANDS:
        text = help_of(capsys, f"{command} --help")
        assert 6 < len(text.splitlines()) < 80, command
        assert text.count("(required)") == help_of(capsys, f"{command} --help all").count("(required)"), command
    assert "--rotary_base" not in help_of(capsys, "pretrain --help")
    assert re.findall(r"^  (--\w+)", help_of(capsys, "pretrain --help lora_al"), re.M) == ["--lora_alpha"]


def test_the_overview_names_every_command_in_groups_on_one_screen(space):
    lines = space.run("--help").out.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 120
    headings = [line for line in lines if line.endswith(":")]
    assert headings == ["Train:", "Predict:", "Generate:", "Retrieve:", "Convert:", "Inspect:"]
    assert set(re.findall(r"\w+", "\n".join(lines))) >= {word for name in COMMANDS for word in name.split()}
    assert sum("_deepspeed" in line for line in lines) == 1


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "pretrain.py", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(torch|numpy)$", imports, re.M)


def test_the_wheel_lists_every_package():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tencentpretrain/**/__init__.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert found == {*listed} - {"tencentpretrain.models"}


def facts(space, flags):
    return dict(line.split(": ", 1) for line in space.run(f"info {flags}").out.splitlines())


@pytest.mark.parametrize(
    ("processor", "example"),
    [("lm", "[CLS] red cat [SEP]"), ("cls", r"[01] \| .*\w+ \."), ("vit", r"media/0.png \| \w+$"), ("mt", r".* \| .*")],
)
def test_info_decodes_a_dataset(space, processor, example):
    space.dataset(processor)
    if processor == "lm":
        space.write("corpus.txt", "red cat\nblue\n")
        space.run("preprocess --corpus_path corpus.txt --vocab_path vocab.txt --data_processor lm")
        example = re.escape(example)
    found = facts(space, "dataset.pt --examples_num 1")
    assert re.match(example, found["example 0"])
    assert "example 1" not in found


def test_info_describes_every_stored_kind(space, expected):
    assert facts(space, "run.state")["updates"] == facts(space, "run.state/state.pt")["updates"] == "3"
    distinct = {tensor.data_ptr(): tensor.numel() for tensor in space.weights("run-3").values()}
    assert facts(space, "run-3")["parameters"] == f"{sum(distinct.values()):,}"
    assert json.loads(facts(space, "classifier")["labels"]) == ["animal", "colour"]
    assert facts(space, "passages.index")["example 0"] == "1 | red | red green blue ."
    torch.save(dict(space.weights("run-3")), "bare", _use_new_zipfile_serialization=False)
    assert facts(space, "bare")["kind"] == "checkpoint of the original"
    space.vocabulary()
    space.write("old.pt", pickle.dumps((([2, 5, 13, 3], 4), 4)))
    assert facts(space, "old.pt --vocab_path vocab.txt")["example 0"] == "[CLS] red cat [SEP] | 4"
    assert "notes.txt: is no dataset" in space.error(f"info {space.write('notes.txt', documents()).name}")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_compares_runs_and_keeps_text_as_text(space):
    space.vocabulary()
    space.config()
    labels, odd = ("<script>a</script>", "$x^$ & <b>"), "<img src=x>"
    space.write("data", table(40, labels=labels))
    tune = f"finetune classifier {BERT} --train_path data --dev_path data --epochs_num 2 --report_steps 1"
    space.run(f"{tune} --output_model_path first")
    space.run(f"{tune} --output_model_path '{odd}' --learning_rate 0.003")
    space.run(f"report first.metrics.jsonl '{odd}' --output_path new/page.html")
    page = Page((space.folder / "new/page.html").read_text())
    assert not {"script", "b", "img"} & {*page.tags}
    assert all(link.startswith("#") for link in page.links)
    assert {*labels, odd, "loss", "f1", "learning rate", "tokens per second"} <= {*page.texts}
    start = page.texts.index("learning_rate")
    assert page.texts[start : start + 3] == ["learning_rate", "2e-05", "0.003"]
    counts = [int(text) for text in page.texts if text.isdigit()][-4:]
    assert (counts[0] + counts[2], counts[1] + counts[3]) == (20, 20)
    assert counts[0] + counts[3] == round(40 * space.metrics(odd, "dev")[-1]["acc"])
    assert "must end in .html" in space.error("report first --output_path first.state/state.pt")
    space.write("bad.metrics.jsonl", '{"split": "train"}')
    assert "bad.metrics.jsonl:1: is no row" in space.error("report bad")


def test_tensorboard_has_each_row_once_after_a_resume(space):
    space.dataset()
    space.config()
    space.run(f"{TRAIN} --output_model_path out --tensorboard_dir board --stop_at_step 3")
    space.run("pretrain --output_model_path out --resume")
    space.run("pretrain --output_model_path branch --resume_from_checkpoint out.state --total_steps 8")
    events = EventAccumulator("board").Reload()
    for split in ("train", "valid"):
        rows, found = space.metrics("out", split), events.Scalars(f"loss/{split}")
        assert [event.step for event in found] == [row["step"] for row in rows]
        assert [event.value for event in found] == pytest.approx([row["loss"] for row in rows])
