"""What the tests share: a way to run commands, a toy language, and the optional reference files."""

import contextlib
import functools
import io
import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tencentpretrain import cli
from tencentpretrain.checkpoint.state import read_state
from tencentpretrain.cli.parser import parse_flags
from tencentpretrain.config import groups
from tencentpretrain.config.bundled import find_config
from tencentpretrain.config.settings import Settings
from tencentpretrain.trainer import str2dataset, str2trainer
from tencentpretrain.workflows.pretrain.plan import PretrainPlan
from tests import media

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("SHARED_DIR", ROOT.parent / "shared"))
COMPAT, DATA = SHARED / "compat", SHARED / "data"
needs_shared = pytest.mark.skipif(not COMPAT.is_dir(), reason="the reference files and real data are absent")
RUNS_LONG_TESTS = bool(os.environ.get("LONG_TESTS"))
takes_long = pytest.mark.skipif(not RUNS_LONG_TESTS, reason="it takes long; `make test-long` runs it")

TOPICS = (
    ["red", "green", "blue", "pink", "grey", "black", "white", "brown"],
    ["cat", "dog", "fox", "owl", "bee", "ant", "cow", "hen"],
)
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIALS, *TOPICS[0], *TOPICS[1], ".", *(f"<extra_id_{number}>" for number in range(8))]
_SMALL = {"emb_size": 32, "hidden_size": 32, "feedforward_size": 48, "heads_num": 4, "attention_head_size": 8}


def long_except(cases, *usual):
    """The cases of a slow test, of which only `usual` run without `make test-long`."""
    assert set(usual) <= set(cases)
    return [case if case in usual else pytest.param(case, marks=takes_long) for case in cases]


def sentence(rng, topic):
    """Words follow each other in their topic's order, so there is something to learn. Lengths are uneven."""
    start, words = rng.randrange(8), TOPICS[topic]
    return " ".join(words[(start + step) % 8] for step in range(rng.randint(2, 9))) + " ."


def documents(count=60, seed=0):
    rng = random.Random(seed)
    texts = ("\n".join(sentence(rng, number % 2) for _ in range(rng.randint(4, 8))) for number in range(count))
    return "\n\n".join(texts) + "\n"


def table(count=60, seed=0, labels=("0", "1")):
    rng = random.Random(seed)
    return "label\ttext_a\n" + "".join(f"{labels[row % 2]}\t{sentence(rng, row % 2)}\n" for row in range(count))


def corpus_for(format, count=200):
    """A corpus in an objective's format."""
    if format.has_documents or (format.columns == ("text",) and not format.json_only):
        return documents()
    rng = random.Random(0)
    rows = [
        {column: str(row % 2) if column == "label" else sentence(rng, row % 2) for column in format.columns}
        for row in range(count)
    ]
    return "".join((json.dumps(row) if format.json_only else "\t".join(row.values())) + "\n" for row in rows)


@dataclass
class Result:
    code: int
    out: str
    log: str


class Workspace:
    """Runs `tencentpretrain ...` command lines in the working directory."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def attempt(self, line):
        out, log = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(log):
            code = cli.run(shlex.split(line))
        return Result(code, out.getvalue(), log.getvalue())

    def run(self, line):
        result = self.attempt(line)
        assert result.code == 0, result.log
        return result

    def error(self, line, code=2):
        """The one line with which the command fails."""
        result = self.attempt(line)
        assert result.code == code, result.log
        last = result.log.splitlines()[-1]
        assert last.startswith("error: "), result.log
        return last

    def start(self, line, program=("-m", "tencentpretrain"), **options):
        """The command as a process of its own, for tests of signals and launchers."""
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        command = [sys.executable, *map(str, program), *shlex.split(line)]
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes | options)

    def run_on_ranks(self, lines, ranks):
        """Rank 0's Result of each command line, by its name. They all run in one group of processes."""
        self.write("lines.json", json.dumps(lines))
        process = self.start("-m tests.rank_driver lines.json", torchrun(ranks))
        try:
            output = process.communicate(timeout=600)[0]
        finally:
            process.terminate()
        assert process.returncode == 0, output[-6000:]
        results = json.loads((self.folder / "results0.json").read_text())
        return {name: Result(**result) for name, result in results.items()}

    def vocabulary(self, name="vocab.txt"):
        return self.write(name, "\n".join(VOCABULARY) + "\n")

    def config(self, bundled="bert/tiny", name="config.json", **changes):
        """A bundled config, shrunk further. A change to None removes the key."""
        values = json.loads(find_config(bundled).read_text())
        values |= {key: size for key, size in _SMALL.items() if key in values} | changes
        return self.write(name, json.dumps({key: value for key, value in values.items() if value is not None}))

    def config_for(self, processor, **changes):
        """A model that can learn this objective, worked out from what its Trainer asks for."""
        trainer = str2trainer[processor]
        sight = next(iter(trainer.sights), "fully_visible")
        fitting = {"encoder": "bilstm"} if sight == "two_way" else {"mask": sight}
        fitting |= {"data_processor": processor, "target": trainer.targets}
        fitting |= {"share_embedding": False} if str2dataset[processor].has_target_tokenizer else {}
        if trainer.needs_dual or str2dataset[processor].format.has_media:
            small = {"conv_channels": [32, 64]} if processor == "s2t" else {} if processor == "ict" else {"img_dim": 16}
            small |= {"vqgan_model_path": "vq"} if str2dataset[processor].has_image_codes else {}
            return self.config(f"{processor.replace('dalle', 'dall-e')}/tiny", **small | changes)
        return self.config("bart/tiny" if trainer.needs_decoder else "bert/tiny", **fitting | changes)

    def dataset(self, processor="bert", flags="", name="dataset.pt"):
        """Writes vocab.txt, corpus.txt and a dataset in the toy language."""
        builder = str2dataset[processor]
        self.vocabulary()
        if builder.format.has_media:
            self.write("corpus.txt", media.table(self, builder.format.columns, sounds=processor == "s2t"))
        else:
            self.write("corpus.txt", corpus_for(builder.format))
        if builder.has_image_codes:
            media.random_image_tokenizer(self.folder / "vq")
        flags += " --tgt_vocab_path vocab.txt" * builder.has_target_tokenizer
        given = f"--corpus_path corpus.txt --vocab_path vocab.txt --dataset_path {name} --data_processor {processor}"
        self.run(f"preprocess {given} --seq_length 32 {flags}")
        return self.folder / name

    def metrics(self, output, split=None):
        rows = map(json.loads, (self.folder / f"{output}.metrics.jsonl").read_text().splitlines())
        return [row for row in rows if split in (None, row["split"])]

    def weights(self, name):
        return torch.load(self.folder / name, weights_only=True)

    def optimizer_state(self, output):
        """What a run's state holds for each parameter, whole."""
        state = read_state(self.folder / f"{output}.state")
        allocate = functools.partial(torch.empty_like, device="cpu")
        return {name: state.optimizer_state(name, allocate) for name in state.engine["optimizer"]}

    def assert_same_weights(self, first, second, atol=0.0):
        """The true gradient of a key bias is zero, and Adam amplifies its rounding noise; so a tolerance skips it."""
        one, other = self.weights(first), self.weights(second)
        assert list(one) == list(other)
        for name in one:
            if not (atol and name.endswith("linear_layers.1.bias")):
                torch.testing.assert_close(one[name], other[name], atol=atol, rtol=0, msg=lambda text: name + text)  # noqa: B023


def manual_commands(page):
    """The page's `python SCRIPT ...` lines, as `Workspace.run` takes them."""
    lines = re.findall(r"^python (\S+\.py) (.*)", (ROOT / page).read_text().replace("\\\n", " "), re.MULTILINE)
    return [f"{command_of(script)} {flags}" for script, flags in lines]


def command_of(script):
    return re.search(r'main\("(.*)"\)', (ROOT / script).read_text())[1]


def plain(example):
    """An Example as lists, which compare."""
    streams = {
        name: [
            (one.ids.tolist(), one.segments.tolist(), *([] if one.media is None else [one.media.tobytes()]))
            for one in example.texts(name)
        ]
        for name in example.streams
    }
    return streams, {name: (own.positions.tolist(), own.values.tolist()) for name, own in example.labels.items()}


def untimed(rows):
    return [
        {key: value for key, value in row.items() if key not in ("seconds", "tokens_per_second", "mfu")} for row in rows
    ]


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def plan_for(flags, device="cpu"):
    """What pretrain.py makes of these flags, short of training."""
    given = Settings(
        groups.PRETRAIN, parse_flags("", "", groups.PRETRAIN, shlex.split(f"--output_model_path unused {flags}"))
    )
    return PretrainPlan(given, torch.device(device))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks):
    return (
        f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}".split()
    )
