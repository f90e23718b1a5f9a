"""Score a checkpoint on a dataset or a text."""

import dataclasses
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from tencentpretrain.batch import Metrics, Terms
from tencentpretrain.config.data import CorpusConfig, DataConfig, PreprocessConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tools import EvaluateConfig
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.engines.base import measure
from tencentpretrain.errors import InputError
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.objectives import str2objective
from tencentpretrain.tasks.base import Item
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.workflows.preprocess import open_corpus, write_dataset
from tencentpretrain.workflows.pretrain import datasets
from tencentpretrain.workflows.pretrain.fit import check_fit
from tencentpretrain.workflows.recipe import choose_recipe, lengths_of, with_image_tokenizer

_TOKENS_PER_BATCH = 1 << 15  # Where the user names no batch size, since a model's own length may be great.


def evaluate(settings: Settings) -> None:
    """Print a model's scores as JSON: a classifier's on a table, or else those of a pre-training objective."""
    config = settings.build(EvaluateConfig)
    corpus = config.corpus_path + config.test_path
    if bool(corpus) == bool(config.dataset_path):
        raise InputError("give either --dataset_path or --corpus_path")
    stored = StoredModel(settings, chooses_tokenizer=False)
    if corpus and "output_layer_2.weight" in stored.source.tensors:
        scores = _score_table(stored.source, corpus)
    else:
        scores = _score_objective(stored, corpus, config.dataset_path or ())
    print(json.dumps(scores))


def _score_table(source: ModelSource, paths: Sequence[str]) -> Metrics:
    predictor, items = Predictor(ClassifierTask, source), list[Item]()
    labels = cast(ClassifierTask, predictor.task).labels
    for path in paths:
        table = predictor.task.table(path, "test")
        labels.accept_spellings(path, (row.cells["label"] for row in table.rows))
        items += predictor.task.items(table.rows, table.tally)
        table.tally.log(path)
    if not items:
        raise InputError(f"{' '.join(paths)}: has no usable row")
    scores = predictor.task.score(predictor.task.condensed(predictor.results(items)))
    return scores | {"examples": len(items), "seq_length": source.settings["seq_length"]}


def _score_objective(stored: StoredModel, corpus: tuple[str, ...], dataset_paths: Sequence[str]) -> Metrics:
    settings, source = stored.settings, stored.source
    settings.add(Source.STORED, _own_lengths(source), source.stored[0])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dataset")
        if corpus:
            data = settings.build(DataConfig, data_processor=_processor_for_text(source))
            files = CorpusConfig(corpus_path=corpus)
            write_dataset(*open_corpus(settings, files, data, PreprocessConfig(), [source.stored]), path)
        opened = [datasets.open_dataset(name) for name in dataset_paths or [str(path)]]
    data = datasets.settle_data_config(settings, opened)
    objective = str2objective[data.data_processor]
    stored_files = [*((dataset.path, dataset.about) for dataset in opened), source.stored]
    recipe = choose_recipe(settings, data, objective.dataset, stored_files)
    arranged = [datasets.arranged(dataset, objective, recipe) for dataset in opened]
    labels = None
    if "label" in objective.dataset.format.columns:
        if names := source.about.get("labels"):
            labels = LabelSet(names)
            for dataset in opened:
                labels.accept_spellings(dataset.path, dataset.about.get("labels", []))
        else:
            labels = datasets.as_classes(arranged, datasets.labels_in(arranged), source.described.labels_num)
    recipe, decided = with_image_tokenizer(recipe, objective.dataset, source)
    stored.tokenizer, trainer = recipe.tokenizer, objective.trainer
    tgt_tokenizer = None if recipe.tgt_tokenizer is recipe.tokenizer else recipe.tgt_tokenizer
    if labels:
        decided["labels_num"] = len(labels)
    decided["label_smoothing"] = None
    model = stored.load(trainer.targets, tgt_tokenizer, trainer.needs_dual, trainer.reads, **decided)
    check_fit(model, trainer, data.data_processor)
    recipe = dataclasses.replace(recipe, prefix_lm_loss=model.config.prefix_lm_loss, labels=labels, model=model.config)
    parts = list(map(datasets.Part.whole, arranged))
    loader, hardware = datasets.mixed(datasets.build_loaders(parts, "test", objective, recipe)), stored.hardware
    batch_size = stored.config.batch_size
    if not settings.is_given("batch_size") and not objective.dataloader.compares_examples:
        batch_size = max(1, min(batch_size, _TOKENS_PER_BATCH // data.seq_length))

    def measure_all(own: DataLoader) -> Terms:
        batches = own.in_order(batch_size)
        with hardware.predicting():
            return measure(batches, lambda batch, module: module(own.finish(batch)), model, hardware.device)

    metrics, terms = trainer.score_held_out(loader, measure_all, model.config)
    metrics |= {"examples": len(loader), "labels": sum(term.count for term in terms.values())}
    if "bpb" in metrics:
        metrics["bytes"] = loader.label_bytes()
    return metrics | lengths_of(recipe, objective.dataset)


def _own_lengths(source: ModelSource) -> dict[str, int]:
    """Return the lengths that the model was pre-trained at or, if it was imported, the one that its config states."""
    if "pretrained_lengths" in source.about:
        return source.about["pretrained_lengths"]
    model = source.described
    is_stated = source.settings.source_of("seq_length") > Source.DEFAULT
    if is_stated or model.encoder == "dual" or model.input_kind != "text":
        return {}
    if source.stored_config and not source.about.keys() & {"data_processor", "task"}:
        return {"seq_length": model.max_seq_length}
    # Nothing says how many of its positions were trained.
    return {"seq_length": min(DataConfig.seq_length, model.max_seq_length)}


def _processor_for_text(source: ModelSource) -> str:
    """Return the flag's objective, or else the model's own; but plain masking if that needs documents and pairs."""
    settings, model = source.settings, source.described
    given = settings.build(DataConfig).data_processor
    own = given if settings.is_given("data_processor") else source.about.get("data_processor")
    if own is not None and (settings.is_typed("data_processor") or own not in ("bert", "albert")):
        return own
    if model.decoder:
        return "t5" if model.relative_position_embedding else "bart"
    return "lm" if "lm" in model.target else "mlm"
