"""Score a checkpoint on a dataset or a text."""

import dataclasses
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tencentpretrain.batch.metrics import Metrics
from tencentpretrain.config import OptimConfig
from tencentpretrain.config.data import CorpusConfig, DataConfig, PreprocessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import EvaluateConfig
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.engines.native import NativeEngine
from tencentpretrain.errors import InputError
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.objectives import str2objective
from tencentpretrain.tasks.base import Item
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.workflows.preprocess import open_corpus, write_dataset
from tencentpretrain.workflows.pretrain.datasets import (
    arranged,
    build_loader,
    find_labels,
    open_dataset,
    settle_data_config,
)
from tencentpretrain.workflows.pretrain.fit import check_fit
from tencentpretrain.workflows.recipe import choose_recipe, with_image_tokenizer


def evaluate(settings: Settings) -> None:
    config = settings.build(EvaluateConfig)
    corpus = config.corpus_path + config.test_path
    if bool(corpus) == bool(config.dataset_path):
        raise InputError("give either --dataset_path or --corpus_path")
    runner = StoredModel(settings, chooses_tokenizer=False)
    if corpus and "output_layer_2.weight" in runner.source.tensors:
        scores = _score_table(runner, corpus)
    else:
        scores = _score_objective(runner, corpus, config.dataset_path)
    print(json.dumps(scores))


def _score_table(runner: StoredModel, paths: Sequence[str]) -> Metrics:
    predictor, items = Predictor(ClassifierTask, runner.source), list[Item]()
    for path in paths:
        table = predictor.task.table(path, "test")
        items += predictor.task.items(table.rows, table.tally)
        table.tally.log(path)
    if not items:
        raise InputError(f"{' '.join(paths)}: has no usable row")
    return predictor.task.score(list(predictor.results(items))) | {"examples": len(items)}


def _score_objective(runner: StoredModel, corpus: tuple[str, ...], dataset_path: str | None) -> Metrics:
    settings, stored = runner.settings, [runner.source.stored]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(dataset_path or Path(folder, "dataset"))
        if corpus:
            processor = (
                settings["data_processor"] if settings.is_typed("data_processor") else _processor_for_text(runner)
            )
            data = settings.build(DataConfig, data_processor=processor)
            write_dataset(
                *open_corpus(settings, CorpusConfig(corpus_path=corpus), data, PreprocessConfig(), stored), path
            )
        opened = open_dataset(str(path))
    data = settle_data_config(settings, opened)
    objective = str2objective[data.data_processor]
    recipe = choose_recipe(settings, data, objective.dataset, [(opened.path, opened.about), *stored])
    dataset = arranged(opened, objective, recipe)
    labels = None
    if "label" in objective.dataset.format.columns:
        names = runner.source.about.get("labels")
        labels = LabelSet(names) if names else find_labels(dataset, settings["labels_num"])
    recipe, decided = with_image_tokenizer(recipe, objective.dataset, runner.source)
    runner.tokenizer, trainer = recipe.tokenizer, objective.trainer
    tgt_tokenizer = None if recipe.tgt_tokenizer is recipe.tokenizer else recipe.tgt_tokenizer
    decided |= {"label_smoothing": None} | ({"labels_num": len(labels)} if labels else {})
    model = runner.load(trainer.targets, tgt_tokenizer, trainer.needs_dual, trainer.reads, **decided)
    check_fit(model, trainer, data.data_processor)
    recipe = dataclasses.replace(recipe, prefix_lm_loss=settings["prefix_lm_loss"], labels=labels, model=model.config)
    loader = build_loader(dataset, range(dataset.documents_num), "test", objective, recipe)
    engine = NativeEngine(model, runner.hardware, OptimConfig(), pretraining=True)
    terms = engine.measure(loader.in_order(settings["batch_size"]), lambda batch, module: module(loader.finish(batch)))
    counts = {"examples": len(loader), "labels": sum(term.count for term in terms.values())}
    return objective.trainer.held_out_metrics(terms, model.config) | counts


def _processor_for_text(runner: StoredModel) -> str:
    """The model's own objective, but plain masking for those that would need documents and pairs."""
    settings, about = runner.settings, runner.source.about
    own = settings["data_processor"] if settings.is_given("data_processor") else about.get("data_processor")
    if own in (None, "bert", "albert"):
        two_stacks = "t5" if settings["relative_position_embedding"] else "bart"
        return two_stacks if settings["decoder"] else "lm" if "lm" in settings["target"] else "mlm"
    return own
