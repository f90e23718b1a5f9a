"""How much sooner a whole `train` command reaches the loss of a whole, tuned run with transformers.

The baseline is baseline_run.py. For each budget, its rate, batch and depth are stepped in turn while that helps. It
gets the widths, vocabulary and row length that our rule gives its depth. `train` then gets shorter or longer budgets,
and the shortest run that reaches the baseline's loss counts. Runs are timed from outside, one at a time, on the CPU.

`evaluate` scores both sides' Hugging Face folders on the same unseen text: in bits per byte for gpt, and by the masked
loss for bert. That loss depends on the tokenizer and the rows, so for bert both sides are given the same.
"""

import contextlib
import functools
import gzip
import io
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from common import DATA, ROOT, Row, command, existing_file, new_parser, report, run, time_train

sys.path.insert(0, str(ROOT))

from tencentpretrain import cli
from tencentpretrain.budgeted import LEAST_SECONDS
from tencentpretrain.budgeted.rule import Size

RUNG = 2**0.25  # Between the budgets that `train` is given.
MASKED_VOCABULARY, MASKED_ROW_LENGTH = 4096, 128


class Choice(NamedTuple):
    """The baseline's tuned settings."""

    depth: int
    batch: int
    rate: float

    def stepped(self, name: str, direction: int) -> "Choice":
        if name == "depth":
            return self._replace(depth=max(1, self.depth + direction))
        if name == "batch":
            return self._replace(batch=max(1, round(self.batch * 2**direction)))
        return self._replace(rate=self.rate * 2**direction)


@dataclass(frozen=True)
class Race:
    """The two sides' runs on one corpus."""

    kind: str
    corpus: Path
    valid: Path
    precision: str
    attention: str

    @functools.cached_property
    def common_flags(self) -> dict[str, Any]:
        flags = {"kind": self.kind, "corpus_path": self.corpus, "precision": self.precision}
        if self.kind == "gpt":
            return flags
        vocabulary = self.corpus.with_name("tokenizer.json")
        sizes = {"delimiter": "bpe", "vocab_size": MASKED_VOCABULARY}
        run(command("scripts/build_vocab.py", corpus_path=self.corpus, output_path=vocabulary, **sizes))
        return flags | {"vocab_path": vocabulary, "seq_length": MASKED_ROW_LENGTH}

    def baseline(self, seconds: float, choice: Choice) -> Row:
        size = Size(choice.depth)
        flags = {name: value for name, value in size.flags.items() if name != "emb_size"}
        flags |= {"vocab_size": size.full_vocabulary, "seq_length": size.row_length, **self.common_flags}
        flags |= {"batch_size": choice.batch, "learning_rate": choice.rate, "attention": self.attention}
        with tempfile.TemporaryDirectory() as folder:
            started = time.time()
            run(command("benchmarks/baseline_run.py", **flags, output_model_path=folder, deadline=started + seconds))
            spent = time.time() - started
            return self._row("baseline", choice, int(Path(folder, "tokens.txt").read_text()), spent, folder)

    def ours(self, seconds: float) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "model")
            spent, plan, last = time_train(output, **self.common_flags, budget=f"{seconds:.0f}s")
            choice = Choice(plan["layers_num"], plan["batch_size"], plan["learning_rate"])
            return self._row("train", choice, last["tokens"], spent, f"{output}.hf")

    def _row(self, side: str, choice: Choice, tokens: int, seconds: float, export: str) -> Row:
        flags = command("", load_model_path=export, corpus_path=self.valid, full_sentences=True, log_level="ERROR")[2:]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if cli.run(["evaluate", *flags]):
                sys.exit(1)
        scores = json.loads(printed.getvalue())
        row = {"side": side, **choice._asdict(), "rate": f"{choice.rate:g}", "tokens": tokens, "seconds": seconds}
        row["score"] = f"{scores.get('bpb', scores['loss']):.4f}"
        print(json.dumps(row), file=sys.stderr, flush=True)
        return row


def tune_baseline(race: Race, seconds: float, best: Choice, names: list[str]) -> tuple[Choice, Row]:
    result = functools.cache(lambda choice: race.baseline(seconds, choice))
    for name in names:
        for direction in (1, -1):
            while float(result(best.stepped(name, direction))["score"]) < float(result(best)["score"]):
                best = best.stepped(name, direction)
    return best, result(best)


def shortest_run(race: Race, target: float, guess: float) -> Row:
    guess = max(guess, LEAST_SECONDS)
    result = functools.cache(lambda rung: race.ours(guess * RUNG**rung))
    rung = 0
    while float(result(rung)["score"]) > target:
        rung += 1
    while guess * RUNG ** (rung - 1) >= LEAST_SECONDS and float(result(rung - 1)["score"]) <= target:
        rung -= 1
    return result(rung)


def main() -> None:
    parser = new_parser(__doc__, text=None)
    files = sorted(DATA.glob("prose/train-*"))
    parser.add_argument("--corpus_path", nargs="+", type=existing_file, default=files, help="JSON Lines, gzipped")
    parser.add_argument("--valid_path", type=existing_file, default=str(DATA / "prose/valid.jsonl.gz"))
    parser.add_argument("--kind", choices=("gpt", "bert"), default="gpt")
    parser.add_argument("--seconds", nargs="+", type=float, default=[120, 1200], help="the baseline's budgets")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa", help="the baseline's")
    parser.add_argument("--start", nargs=3, default=[2, 16, 4e-3], metavar=("DEPTH", "BATCH", "RATE"))
    parser.add_argument("--tune", nargs="*", choices=Choice._fields, default=["rate", "batch", "depth"])
    parser.add_argument("--guess", type=float, default=4, help="the ratio to try first")
    arguments, rows = parser.parse_args(), []
    choice = Choice(int(arguments.start[0]), int(arguments.start[1]), float(arguments.start[2]))
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        corpus.write_bytes(b"".join(gzip.decompress(path.read_bytes()) for path in arguments.corpus_path))
        race = Race(arguments.kind, corpus, arguments.valid_path, arguments.precision, arguments.attention)
        for seconds in arguments.seconds:
            choice, theirs = tune_baseline(race, seconds, choice, arguments.tune)
            ours = shortest_run(race, float(theirs["score"]), seconds / arguments.guess)
            rows += [theirs | {"sooner": None}, ours | {"sooner": theirs["seconds"] / ours["seconds"]}]
    facts = {name: version(name) for name in ("torch", "transformers")}
    report({"results": rows}, facts | {"kind": arguments.kind, "precision": arguments.precision}, arguments.json)


if __name__ == "__main__":
    main()
