"""Runs side by side on one HTML page that needs no other file and has no script.

Text from users' files is escaped, and none of it goes into the charts.
"""

import io
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from tencentpretrain.checkpoint.state import STATE_FILE, read_state
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import ReportConfig
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.files.json_text import parse_object
from tencentpretrain.files.text import TextFile

logger = logging.getLogger(__name__)

_METRICS = ".metrics.jsonl"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's.
_SPLITS: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1, "alpha": 0.6},
    "test": {"marker": "*", "markersize": 10, "linestyle": ""},
}
_HELD_OUT: dict[str, Any] = {"marker": "o", "markersize": 4, "linewidth": 2}
_CAPTIONS = {"lr": "learning rate", "tokens_per_second": "tokens per second", "mfu": "model FLOPs utilisation"}
_CLASS_MEASURES = ("precision", "recall", "f1", "support")
_AXES = ("step", "tokens", "seconds")
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Training report</title><style>
body { font: 15px system-ui, sans-serif; color: #222; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
td, th { border-bottom: 1px solid #ddd; padding: .3rem .8rem; text-align: right }
tr > :first-child { text-align: left }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
</style><h1>Training report</h1>"""


class Run(NamedTuple):
    """A run brings its rows of metrics and, if its state was saved, its settings and last confusion matrix."""

    label: str  # HTML: the run's name after a square of its colour.
    colour: str
    rows: list[dict[str, Any]]
    settings: Mapping[str, Any]
    confusion: Mapping[str, Any]


def write_report(settings: Settings) -> None:
    """Write one HTML page with the runs' last scores, curves, settings and confusion matrices."""
    config = settings.build(ReportConfig)
    names = [path.rstrip("/").removesuffix(_METRICS).removesuffix(".state") for path in config.run_paths]
    if not config.output_path.lower().endswith((".html", ".htm")):  # So that it replaces none of a run's files.
        raise InputError(f"{config.output_path}: --output_path must end in .html")
    runs = [_read_run(name, colour) for name, colour in zip(names, cycle(_COLOURS))]
    page = [_HEAD, "<h2>Last scores</h2>", _scores(runs), *_classes(runs), *_curves(runs)]
    page += [*_differences(runs), *_confusions(runs)]
    with write_atomically(config.output_path) as file:
        file.write("\n".join(page).encode(errors="replace"))
    logger.info("Wrote %s", config.output_path)


def _read_run(name: str, colour: str) -> Run:
    path, rows = name + _METRICS, []
    for number, line in TextFile(path).lines():
        if line.strip():
            rows.append(row := parse_object(line, path, number))
            if not (isinstance(row.get("split"), str) and {*_AXES} <= _numbers(row).keys()):
                raise InputError(f"{path}:{number}: is no row of metrics")
    if not rows:
        raise InputError(f"{path}: the run has reported nothing yet")
    label = f'<span style="color: {colour}">■</span> {escape(name)}'
    if not Path(f"{name}.state", STATE_FILE).is_file():
        logger.warning("%s: has no saved state, so its settings are not shown", name)
        return Run(label, colour, rows, {}, {})
    state = read_state(Path(f"{name}.state"))
    return Run(label, colour, rows, state.settings, state.progress.confusion)


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float) and not _is_of_a_class(name)}


def _is_of_a_class(name: str) -> bool:
    return name.startswith(tuple(f"{measure}/" for measure in _CLASS_MEASURES))


def _scores(runs: Sequence[Run]) -> str:
    last = [(run, row) for run in runs for row in {row["split"]: row for row in run.rows}.values()]
    names = [*dict.fromkeys([*_AXES, *(name for _, row in last for name in _numbers(row) if name not in _CAPTIONS)])]
    rows = [[run.label, escape(row["split"]), *(_number(row.get(name)) for name in names)] for run, row in last]
    return _table(["run", "split", *map(escape, names)], rows)


def _classes(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for row in {row["split"]: row for row in run.rows}.values():
            if labels := [name.removeprefix("support/") for name in row if name.startswith("support/")]:
                yield f"<h2>Classes of {run.label}</h2><p>On {escape(row['split'])} at step {row['step']}.</p>"
                cells = (
                    [escape(one), *(_number(row.get(f"{name}/{one}")) for name in _CLASS_MEASURES)] for one in labels
                )
                yield _table(["class", *_CLASS_MEASURES], cells)


def _curves(runs: Sequence[Run]) -> Iterator[str]:
    names = dict.fromkeys(name for run in runs for row in run.rows for name in _numbers(row) if name not in _AXES)
    charts = [(name, "step") for name in sorted(names, key=lambda name: (name != "loss", name in _CAPTIONS))]
    yield "<h2>Curves</h2><p>Thin lines are training, dots validation, and stars the test.</p><section>"
    for name, axis in [*charts[:1], ("loss", "seconds"), *charts[1:]]:
        caption = "loss over training time" if axis == "seconds" else escape(_CAPTIONS.get(name, name))
        yield f"<figure><figcaption>{caption}</figcaption>{_chart(runs, name, axis)}</figure>"
    yield "</section>"


def _chart(runs: Sequence[Run], name: str, axis: str) -> str:
    figure = import_extra("matplotlib.figure", "report", "the report").Figure((4.6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=axis)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    for run in runs:
        for split in dict.fromkeys(row["split"] for row in run.rows):
            points = [(row[axis], row[name]) for row in run.rows if row["split"] == split and name in _numbers(row)]
            style = {"marker": "." if len(points) == 1 else ""} | _SPLITS.get(split, _HELD_OUT)
            axes.plot(*zip(*points, strict=True), color=run.colour, **style)
    if name == "perplexity":
        axes.set_yscale("log")
    elif name in _CAPTIONS:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    drawing = io.StringIO()
    figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + drawing.getvalue().partition("<svg")[2]


def _differences(runs: Sequence[Run]) -> Iterator[str]:
    known = [run for run in runs if run.settings]
    names = sorted({name for run in known for name in run.settings})
    values = {name: [json.dumps(run.settings.get(name), ensure_ascii=False) for run in known] for name in names}
    differing = [[escape(name), *map(escape, own)] for name, own in values.items() if len({*own}) > 1]
    shared = [[escape(name), escape(own[0])] for name, own in values.items() if len({*own}) == 1]
    if len(known) > 1:
        yield "<h2>Settings that differ</h2>"
        yield _table(["", *(run.label for run in known)], differing) if differing else "<p>None.</p>"
    if known:
        summary = "All other settings" if len(known) > 1 else "All settings"
        yield f"<p><details><summary>{summary}</summary>{_table([], shared)}</details>"


def _confusions(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        if last := run.confusion:
            matrix, place = last["matrix"], escape(f"{last['split']} at step {last['step']}")
            most = max([1, *(count for counts in matrix.values() for count in counts)])
            yield f"<h2>Confusion matrix of {run.label}</h2>"
            yield f"<p>On {place}. Rows are predicted, columns are the truth.</p><table>"
            yield "<tr><th>predicted ↓, truth →" + "".join(f"<th>{escape(label)}" for label in matrix)
            for label, counts in matrix.items():
                cells = (f'<td style="background: rgb(0 114 178 / {0.5 * one / most:.2f})">{one:d}' for one in counts)
                yield f"<tr><th>{escape(label)}{''.join(cells)}"
            yield "</table>"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Make a table of cells that are HTML already."""
    lines = ["".join(f"<th>{cell}" for cell in header), *("".join(f"<td>{cell}" for cell in row) for row in rows)]
    return "<table>" + "".join(f"<tr>{line}" for line in lines if line) + "</table>"


def _number(value: object) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
