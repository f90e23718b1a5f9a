"""Several runs of the classifier under one command: cross-validation, and a grid search."""

import functools
import itertools
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tasks import FoldsConfig, GridConfig, PredictFoldsConfig
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output, write_atomically
from tencentpretrain.files.json_text import read_object
from tencentpretrain.inference.prediction_file import write_predictions
from tencentpretrain.inference.predictor import PredictedRow, Predictor
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.runtime import distributed
from tencentpretrain.tasks.base import Result, Table
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.workflows.finetune import run_task
from tencentpretrain.workflows.notices import settle_state
from tencentpretrain.workflows.run_setup import launch

logger = logging.getLogger(__name__)

_SEARCHED = ("batch_size", "learning_rate", "epochs_num")


class _LastModelTask(ClassifierTask):
    keeps_last = True  # Picking an epoch by the score that is then reported would flatter it.


class _FoldTask(_LastModelTask):
    def __init__(self, fold: int, source: ModelSource, training: bool) -> None:
        super().__init__(source, training)
        self._fold = fold
        self.row_numbers: dict[int, int] = {}
        """By the id of a row's cells. Skipped rows count, so that features stay aligned with the table."""
        self.rows_num = 0

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        for row in super().labelled_rows(path, split, tally):
            self.row_numbers[id(row.cells)] = len(self.row_numbers) + tally.skipped
            yield row
        self.rows_num = len(self.row_numbers) + tally.skipped

    def tables(self) -> dict[str, Table]:
        self._whole = whole = super().tables()["train"]
        count, folds = len(whole.rows), self.group(FoldsConfig).folds_num
        if count < folds:
            raise InputError(f"{whole.name}: has {count} rows, too few for --folds_num {folds}")
        size = count // folds + 1
        if size * (folds - 1) < count:  # The original's blocks, unless they would leave the last fold empty.
            start, stop = self._fold * size, (self._fold + 1) * size
        else:
            start, stop = self._fold * count // folds, (self._fold + 1) * count // folds
        held_out = Table(f"{whole.name}, fold {self._fold}", whole.rows[start:stop], Tally(whole.tally.skip_bad_rows))
        return {"train": whole._replace(rows=whole.rows[:start] + whole.rows[stop:]), "dev": held_out}

    def learn(self, tables: dict[str, Table]) -> None:
        super().learn({"train": self._whole})

    def about(self) -> CheckpointAbout:
        about = super().about()
        about["settings"]["folds_num"] = self.group(FoldsConfig).folds_num
        return about


def cross_validate(settings: Settings) -> None:
    """Train a classifier per fold, and save each row's probabilities from the model that held it out."""
    launch(_run_folds, settings, prefers_gpu=True)


def _run_folds(device: torch.device, settings: Settings) -> None:
    config = settings.build(FoldsConfig)
    _refuse_flags_of_one_run(settings)
    if config.best_metric:
        logger.warning(
            "--best_metric picks each fold's model by the rows that it is scored on, which flatters the scores"
        )
    models = (Path(_fold_path(config.output_model_path, fold)).resolve() for fold in range(config.folds_num))
    if Path(config.train_features_path).resolve() in models:
        raise InputError(f"{config.train_features_path}: is a fold's model; name another file as --train_features_path")
    chances: dict[int, torch.Tensor] = {}
    scores, runs = [], []
    for fold in range(config.folds_num):
        own = settings.replace(output_model_path=_fold_path(config.output_model_path, fold))
        trainer = run_task(functools.partial(_FoldTask, fold), device, own, keeps_state=True)
        if not trainer.progress.finished:
            return
        trainer.load_saved_model()
        logger.info("Fold %d:", fold)
        task = cast(_FoldTask, trainer.task)
        results = trainer.results("dev", keep=lambda _, logits: logits)
        scores.append(task.score(task.condensed(results)))
        chances |= {task.row_numbers[id(result.item.cells)]: result.outputs[0].softmax(0) for result in results}
        runs.append(trainer.files)
        del trainer  # Its model would stay beside the next.
    means = (sum(own[name] for own in scores) / len(scores) for name in ("acc", "f1"))
    logger.info("Mean over the folds: Acc. : %.4f, Macro F1 : %.4f", *means)
    skipped = torch.full((len(task.labels),), torch.nan)
    features = [chances.get(number, skipped) for number in range(task.rows_num)]
    distributed.on_leader(lambda: _save_array(config.train_features_path, features))
    for files in runs:
        settle_state(files, config.remove_state)


def predict_with_folds(settings: Settings) -> None:
    """Run every fold's model over --test_path, and save the mean of their probabilities."""
    config = settings.build(PredictFoldsConfig)
    if config.load_model_path is None:
        raise InputError("--load_model_path is required")
    folds: list[list[Result | None]] = []
    folds_num = config.folds_num
    while len(folds) < folds_num:
        own = settings.replace(load_model_path=_fold_path(config.load_model_path, len(folds)))
        if not config.prediction_path:
            own.mark_needless(
                ["output_logits", "output_prob", "keep_columns", "plain_cells"], "there is no --prediction_path"
            )
        predictor = Predictor(ClassifierTask, ModelSource.trained(own, "load_model_path"))
        folds_num = own.build(PredictFoldsConfig).folds_num  # Each fold's checkpoint says how many there are.
        kept, results = [], list[Result | None]()
        for cells, one in predictor.rows_of(config.test_path):
            kept.append(cells)
            results.append(Result(one.item._replace(examples=()), one.outputs) if one else None)
        folds.append(results)
    skipped = torch.full((predictor.task.config.require("labels_num"),), torch.nan)
    means = [
        torch.stack([one.outputs[0].softmax(0) if one else skipped for one in row]).mean(0)
        for row in zip(*folds, strict=True)
    ]
    _save_array(config.test_features_path, means)
    if config.prediction_path:
        averaged = (Result(one.item, [mean.log()]) if one else None for one, mean in zip(folds[0], means, strict=True))
        write_predictions(predictor.task, map(PredictedRow, kept, averaged))


def search_grid(settings: Settings) -> None:
    """Train a classifier for each combination of the listed settings, and log the best."""
    launch(_run_grid, settings, prefers_gpu=True)


def _run_grid(device: torch.device, settings: Settings) -> None:
    """No model is kept. The scores so far are, so that --resume need not repeat a finished run."""
    # These are read by name, because a resumed trial takes its required flags from its own state.
    grid, output = settings.build(GridConfig), settings["output_model_path"]
    _refuse_flags_of_one_run(settings)
    if settings["test_path"]:
        advice = "run the best settings with run_classifier.py"
        raise InputError(f"a grid search keeps no model to score on --test_path; {advice}")
    if not (settings["dev_path"] or settings["dev_fraction"]):
        raise InputError("a grid search needs rows to score; give --dev_path, or a --dev_fraction above 0")
    if settings["best_metric"] not in (None, "acc", "f1", "macro_f1"):
        raise InputError(f"a grid search compares acc or f1, not {settings.describe('best_metric')}")
    if settings["remove_state"]:
        logger.info("--remove_state is needless: a grid search keeps no state")
    scratch, record = Path(f"{output}.grid"), Path(f"{output}.grid.json")
    if given := [settings.describe(name) for name in _SEARCHED if settings.is_given(name)]:
        logger.info("%s is needless: the lists decide that", ", ".join(given))
    check_output(record, create=False)
    scores = _read_scores(record) if settings["resume"] and record.exists() else {}
    if not settings["resume"] and not settings["overwrite"]:
        ledger.guard([record], ledger.Aside(output))
    # With these in a trial's name, a resumed search compares no scores of different kinds.
    shared = [settings.describe(name) for name in ("best_metric", "class_weights") if settings.is_given(name)]
    trials = {}
    for values in itertools.product(grid.batch_size_list, grid.learning_rate_list, grid.epochs_num_list):
        flags = dict(zip(_SEARCHED, values, strict=True))
        trials[" ".join([*(f"--{name} {value}" for name, value in flags.items()), *shared])] = flags

    def keep_scores() -> None:
        with write_atomically(record) as file:
            file.write(json.dumps(scores, indent=2).encode())
        for path in scratch.rglob("*"):
            ledger.note(path, "output")
        shutil.rmtree(scratch)

    for trial, flags in trials.items():
        if trial not in scores:
            logger.info("Trying %s", trial)
            own = settings.replace(**flags, output_model_path=scratch / "-".join(map(str, flags.values())))
            trainer = run_task(_LastModelTask, device, own, keeps_state=True)
            progress, has_dev, metric = trainer.progress, "dev" in trainer.items, trainer.metric
            del trainer  # Its model would stay beside the next.
            if not has_dev:
                raise InputError("a grid search needs rows to score; give --dev_path")
            if not progress.finished:
                return
            scores[trial] = [row for row in map(json.loads, progress.rows) if row["split"] == "dev"][-1][metric]
            distributed.on_leader(keep_scores)
    best = max(trials, key=scores.__getitem__)
    name = "Acc." if settings["best_metric"] in (None, "acc") else "macro F1"
    logger.info("Best %s is: %.4f, on configuration %s", name, scores[best], best)


def _read_scores(record: Path) -> dict[str, float]:
    with ledger.own_files():
        scores = read_object(record)
    for trial, score in scores.items():
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise InputError(f"{record}: {trial!r} has no accuracy from 0 to 1; remove it to run that trial again")
    return scores


def _refuse_flags_of_one_run(settings: Settings) -> None:
    if settings["tensorboard_dir"]:
        raise InputError("--tensorboard_dir holds one run, but this command makes several")
    if settings["resume_from_checkpoint"]:
        raise InputError("--resume_from_checkpoint names one run, but this command makes several; use --resume")


def _fold_path(path: str, fold: int) -> str:
    return str(Path(path).with_stem(f"{Path(path).stem}-fold_{fold}"))


def _save_array(path: str, rows: Sequence[torch.Tensor]) -> None:
    with write_atomically(path) as file:
        np.save(file, torch.stack(list(rows)).double().numpy())
    logger.info("Wrote %s", path)
