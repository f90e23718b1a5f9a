"""Whether `train` keeps its budget and chooses well: its own plan, beside the same command with one choice changed.

Every run is a whole command, timed from outside, and all runs on a corpus are scored on the same held-out documents.
The score is bits per byte for gpt, and the masked loss for bert, which only runs with one vocabulary can compare.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import DATA, Row, new_parser, report, time_train

CHANGES = ("shallower", "deeper", "half_batch", "double_batch", "half_rate", "double_rate")


def train(flags: dict[str, Any]) -> tuple[Row, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        seconds, plan, last = time_train(Path(folder, "model"), **flags)
    chosen = {"depth": plan["layers_num"], "batch": plan["batch_size"], "rate": f"{plan['learning_rate']:g}"}
    return chosen | {
        "tokens": last["tokens"],
        "seconds": seconds,
        "score": f"{last.get('bpb', last['loss']):.4f}",
    }, plan


def changed(plan: dict[str, Any], change: str) -> dict[str, Any]:
    """The depth is always stated, so that another timing does not change it as well."""
    depth, batch, rate = plan["layers_num"], plan["batch_size"], plan["learning_rate"]
    return {"depth": depth} | {
        "shallower": {"depth": max(1, depth - 1)},
        "deeper": {"depth": depth + 1},
        "half_batch": {"batch_size": max(1, batch // 2)},
        "double_batch": {"batch_size": 2 * batch},
        "half_rate": {"learning_rate": rate / 2},
        "double_rate": {"learning_rate": 2 * rate},
    }[change]


def main() -> None:
    parser = new_parser(__doc__, text=None)
    parser.add_argument("--corpora", nargs="+", type=Path, default=[DATA / "prose"])
    parser.add_argument("--budgets", nargs="+", default=["2m"])
    parser.add_argument("--kind", choices=("gpt", "bert"), default="gpt")
    parser.add_argument("--changes", nargs="*", choices=CHANGES, default=CHANGES)
    arguments, rows = parser.parse_args(), []
    for corpus in arguments.corpora:
        for budget in arguments.budgets:
            flags = {"corpus_path": corpus, "budget": budget, "kind": arguments.kind}
            own, plan = train(flags)
            for change in (None, *arguments.changes):
                row = train(flags | changed(plan, change))[0] if change else own
                rows.append({"corpus": corpus.name, "budget": budget, "change": change or "none", **row})
                print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    report({"results": rows}, {"kind": arguments.kind}, arguments.json)


if __name__ == "__main__":
    main()
