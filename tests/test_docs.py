"""The manual's commands run, and what it names exists."""

import importlib
import re

import pytest

from tencentpretrain.commands import COMMANDS
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import ProcessConfig
from tests.support import ROOT, documents, table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def script_lines(page):
    """Each script with its flags, shortened to a few steps."""
    text = "".join(code_blocks(page, "sh")).replace("\\\n", " ").replace("--total_steps 1500", "--total_steps 40")
    return re.findall(r"^python (\S+) (.*)", text, re.MULTILINE)


def run_scripts(space, page):
    space.write("corpus.txt", documents())
    for script, flags in script_lines(page):
        process = space.start(flags, [ROOT / script])
        output = process.communicate()[0]
        assert process.returncode == 0, output


def test_the_readmes_commands(space):
    space.write("train.tsv", table(600))
    space.write("dev.tsv", table(10, seed=1))
    run_scripts(space, "README.md")
    assert (space.folder / "out/labels.tsv").read_text().split() == ["label", *"01" * 5]


def test_the_readmes_first_example(space):
    space.write("texts/corpus.txt", documents(300))
    (flags,) = re.findall(r"^tencentpretrain (train .*)", "".join(code_blocks("README.md", "sh")), re.MULTILINE)
    space.run(flags.replace("30m", "20K"))
    assert all((space.folder / f"out/model{suffix}").exists() for suffix in ("", ".html", ".hf"))


def test_the_plugin_example(space):
    space.vocabulary()
    space.write("parts.py", code_blocks("docs/architecture.md", "python")[0])
    run_scripts(space, "docs/architecture.md")
    assert space.metrics("out/direction", "valid")[-1]["acc"] == 1
    again = "pretrain --pretrained_model_path out/direction-best --output_model_path again"
    assert "'direction' is not available" in space.error(again)


def test_the_demo_fills_masks(space):
    printed = space.run("demo --total_steps 3").out
    assert len(re.findall(r"\[MASK\].*\n    \S+ \(\d+%\), ", printed)) == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    kinds = [ProcessConfig, *(kind for command in COMMANDS.values() for kind in command.kinds)]
    known = {name for kind in kinds for one in options_of(kind).values() for name in (one.name, *one.also)} | {
        "help",
        "fp16",
    }
    known |= set(re.findall(r'"--(\w+)"', "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))))
    text = re.sub(
        r"^(\S*(torchrun|deepspeed) .*? \S+\.py|#SBATCH.*|lm_eval .*|srun.*? \S+\.py)", "", page.read_text(), flags=re.M
    )
    assert set(re.findall(r"(?<![\w-])--(?:no_)?([a-z]\w+)\b(?!-)", text)) <= known
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!https:)([\w./]+)", text))


def test_the_public_names_exist():
    rows = re.findall(r"^\| `(tencentpretrain\S*)` \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert rows
    for module, names in rows:
        assert set(re.findall(r"`(\w+)`", names)) <= set(dir(importlib.import_module(module)))
