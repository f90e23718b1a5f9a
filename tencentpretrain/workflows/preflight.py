"""Read the start of a command's data before torch is imported, so that a mistake in it shows at once.

The command then reads the data itself, so these checks may miss anything, but must refuse nothing that it accepts.
"""

import sys
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path

from tencentpretrain.config.data import CorpusConfig, ReadingConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.corpus import DOCUMENTS, LINES, PAIRS, Corpus
from tencentpretrain.data.opening import matching, open_source
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.runtime.logs import quiet

CORPUS_FORMATS = {
    **dict.fromkeys(("bert", "albert", "gsg", "bart"), DOCUMENTS),
    **dict.fromkeys(("mlm", "lm", "llm_pretrain", "bilm", "t5"), LINES),
    **dict.fromkeys(("mt", "prefixlm"), PAIRS),
}
"""The objectives say the same of themselves, but import torch."""
_OF_TEXTS = ("classifier", "classifier_cv", "classifier_grid", "classifier_multi_label", "classifier_prompt")
TASK_INPUTS = {
    **dict.fromkeys((*_OF_TEXTS, "regression", "text2text"), ("text_a",)),
    **dict.fromkeys(("classifier_siamese", "dbqa"), ("text_a", "text_b")),
}
"""So do the tasks."""

_ROWS = 2000
_LARGEST_BYTES = 100_000_000  # Telling the encoding or the quoting may take a pass over a file.


def check_corpus(settings: Settings) -> None:
    """Open the corpus and, if the objective's format is known here, read its first rows."""

    def check() -> None:
        config, reading = settings.build(CorpusConfig), settings.build(ReadingConfig)
        if not _are_small(config.corpus_path):
            return
        if format := CORPUS_FORMATS.get(settings["data_processor"]):
            _read_some(Corpus(config, reading, format, Tally(reading.skip_bad_rows)))
        else:
            _open_files(config.corpus_path, reading)

    _run_quietly(check, settings)


def check_training_tables(task: str, settings: Settings) -> None:
    """Open the tables of a new run and, if the task's columns are known here, read their first rows."""

    def check() -> None:
        paths = [settings[name] for name in ("train_path", "dev_path", "test_path") if settings[name]]
        reading = settings.build(ReadingConfig)
        if not _are_small(paths):
            return
        if task not in TASK_INPUTS:
            _open_files(paths, reading)
            return
        required, names = ["label", *TASK_INPUTS[task]], dict[str, str]()
        optional = [] if "text_b" in required else ["text_b"]
        for path in paths:
            tally = Tally(reading.skip_bad_rows, column_names=dict(names))
            _read_some(read_table(path, required, optional, tally, reading, lists=["label"]))
            names = names or tally.column_names

    if not (settings["resume"] or settings["resume_from_checkpoint"]):  # A saved run brings settings of its own.
        _run_quietly(check, settings)


def check_test_table(task: str, settings: Settings) -> None:
    """Open the table to predict. Only the checkpoint knows its columns, unless a flag names the text's."""

    def check() -> None:
        path, reading = settings["test_path"], settings.build(ReadingConfig)
        if not _are_small([path]):
            return
        if task in TASK_INPUTS and reading.text_column is not None:
            tally = Tally(reading.skip_bad_rows, keep_columns=settings["keep_columns"])
            _read_some(read_table(path, ["text_a"], [], tally, reading))
        else:
            _open_files([path], reading)

    _run_quietly(check, settings)


def check_apart(corpus: Iterable[str], output: str) -> None:
    """Refuse to write a model into a folder of documents."""
    for folder in corpus:
        if Path(folder).resolve() in Path(output).resolve().parents:
            raise InputError(f"{output}: is inside the corpus {folder}, where it would be read as text; name another")


def _run_quietly(check: Callable[[], None], settings: Settings) -> None:
    if "torch" in sys.modules or settings.in_memory:  # There is no time to save, or a stream to spare.
        return
    try:
        with quiet():  # The command will log the same.
            check()
    except InputError:
        check()  # Now with the warnings that may explain the error.


def _are_small(paths: Iterable[str]) -> bool:
    roots = list(chain.from_iterable(map(matching, paths)))
    files = [*roots, *(path for root in roots if root.is_dir() for path in islice(root.rglob("*"), _ROWS))]
    return len(files) < _ROWS and sum(path.stat().st_size for path in files if path.is_file()) <= _LARGEST_BYTES


def _open_files(paths: Iterable[str], reading: ReadingConfig) -> None:
    for path in chain.from_iterable(map(matching, paths)):
        if not path.is_dir():
            open_source(path, reading)


def _read_some(rows: Iterable[object]) -> None:
    for _ in islice(rows, _ROWS):
        pass
