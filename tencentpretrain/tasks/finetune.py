"""Fine-tuning: a Task on the one Trainer."""

import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from tencentpretrain import distributed
from tencentpretrain.checkpoint import load_weights, read_checkpoint
from tencentpretrain.config import OptimConfig, Settings
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.run import FinetuneConfig
from tencentpretrain.data.example import Example
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.loader import ListLoader
from tencentpretrain.data.order import Order
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.engines.choice import EngineChoice
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.tasks import Task, str2task
from tencentpretrain.tasks.predict import compute_logits, task_model_config
from tencentpretrain.tokenizers import Tokenizer, choose_tokenizer
from tencentpretrain.training import Job, Trainer
from tencentpretrain.training.identity import Identity, inheritable
from tencentpretrain.training.launch import launch
from tencentpretrain.training.meter import Metrics
from tencentpretrain.training.run_files import RunFiles
from tencentpretrain.training.start import Start

logger = logging.getLogger(__name__)


class TaskTrainer(Trainer):
    """Validates and saves its state after each epoch, and keeps only the best model."""

    validation_split = "dev"
    validates_at_start = False

    def __init__(self, job: Job, task: Task, examples: Mapping[str, list[Example]]) -> None:
        super().__init__(job)
        self.task, self.examples = task, examples

    def is_save_due(self) -> bool:
        return self.progress.updates % self.job.order.updates_per_epoch == 0

    def is_validation_due(self) -> bool:
        return self.is_save_due() or super().is_validation_due()

    def evaluate(self, split: str) -> Metrics:
        if split == "test":
            logger.info("Test set evaluation.")
            load_weights(self.engine.model, read_checkpoint(self.best_path()))
        with self.engine.evaluating() as model:
            batches = self.job.loaders[split].in_order(self.config.batch_size)
            own = [compute_logits(model, batch.to(self.engine.hardware.device)) for batch in batches]
        # The batches were dealt out in turn, and any fillers come last.
        outputs = torch.cat([logits for turn in zip(*distributed.collect(own), strict=True) for logits in turn])
        return self.task.score(self.examples[split], outputs[: len(self.examples[split])])

    def score(self, metrics: Metrics) -> float:
        return metrics[self.task.metric]

    def report_line(self, metrics: Metrics) -> str:
        epoch, done = divmod(self.progress.updates - 1, self.job.order.updates_per_epoch)
        steps = (done + 1) * self.config.accumulation_steps
        return f"Epoch id: {epoch + 1}, Training steps: {steps}, Avg loss: {metrics['loss']:.3f}"

    def best_path(self) -> Path:
        return self.files.output

    def numbered_path(self, step: int) -> None:
        return None


def finetune(task: str, settings: Settings) -> None:
    launch(functools.partial(_worker, str2task[task]), settings, prefers_gpu=True)


def _worker(task_class: type[Task], device: torch.device, settings: Settings) -> None:
    with RunFiles(settings) as files:
        start = Start(settings, settings["pretrained_model_path"], files.state)
        engine = EngineChoice(settings, device)
        run = Identity(settings, files.state)
        config, optim = settings.build(FinetuneConfig), settings.build(OptimConfig)
        reading = settings.build(ReadingConfig)
        inputs = set(settings.inputs_besides("output_model_path"))
        # Tuning a checkpoint in place is common with the original.
        check_output(files.output, inputs - {config.pretrained_model_path})
        tokenizer = choose_tokenizer(settings, [start.stored])
        task, columns, examples = _read_tables(task_class, config, reading, tokenizer)
        if settings.is_given("labels_num") and settings["labels_num"] != len(task.labels):
            raise InputError(
                f"{config.train_path}: has {len(task.labels)} labels, not {settings.describe('labels_num')}"
            )
        model_config = task_model_config(start, task)
        global_batch = config.batch_size * config.accumulation_steps * distributed.size()
        order = Order(len(examples["train"]), global_batch, config.seed, whole_epochs=True)
        identity = {
            **{f"{split} set": _fingerprint(examples[split]) for split in ("train", "dev")},
            "set of labels": task.labels.names,
            **run.of(order, optim, model_config),
        }
        run.check(identity)
        fresh_heads = [task.target] * _has_other_labels(start, task)
        build_model = functools.partial(start.model, model_config, config.seed, fresh_heads=fresh_heads)
        settings.log_needless()
        job = Job(
            config=config,
            optim=optim,
            engine=engine.start(build_model, optim, pretraining=False),
            files=files,
            order=order,
            total_steps=config.epochs_num * order.updates_per_epoch * config.accumulation_steps,
            loaders={split: ListLoader(own, config.seq_length) for split, own in examples.items()},
            about={
                "tokenizer": tokenizer.to_dict(),
                "task": task.target,
                "labels": task.labels.names,
                "columns": columns,
                "settings": {"seq_length": config.seq_length},
            },
            settings=inheritable(model_config, optim, config, reading),
            identity=identity,
        )
        TaskTrainer(job, task, examples).train()


def _read_tables(
    task_class: type[Task], config: FinetuneConfig, reading: ReadingConfig, tokenizer: Tokenizer
) -> tuple[Task, dict[str, bool], dict[str, list[Example]]]:
    paths = {"train": config.train_path, "dev": config.dev_path, "test": config.test_path}
    tallies = {split: Tally(reading.skip_bad_rows) for split, path in paths.items() if path}
    tables = {split: _labelled_rows(task_class, str(paths[split]), reading, tally) for split, tally in tallies.items()}
    labels = LabelSet.of(row.cells["label"] for row in tables["train"])
    if len(labels) < 2:
        raise InputError(f"{config.train_path}: has only the label {labels}; a classifier needs two or more")
    _warn_of_odd_labels(config.train_path, labels, Counter(row.cells["label"].strip() for row in tables["train"]))
    task, examples, columns = task_class(tokenizer, config.seq_length, labels), {}, _columns(tables["train"])
    for split, rows in tables.items():
        own = _columns(rows)
        if not (own.keys() <= columns.keys() and all(name in own for name, always in columns.items() if always)):
            raise InputError(f"{paths[split]}: has the columns {[*own]}, but {config.train_path} has {[*columns]}")
        examples[split] = list(task.examples(rows, tallies[split]))
        tallies[split].log(paths[split])
        if not examples[split]:
            raise InputError(f"{paths[split]}: has no usable row")
    return task, columns, examples


def _columns(rows: list[TableRow]) -> dict[str, bool]:
    """The input columns, and whether every row has each; in JSON Lines some may not."""
    counts = Counter(name for row in rows for name in row.cells if name != "label")
    return {name: count == len(rows) for name, count in counts.items()}


def _warn_of_odd_labels(path: str, labels: LabelSet, counts: Counter[str]) -> None:
    if respelled := [name for name in counts if name not in labels.names]:
        same = labels.names[labels.find(respelled[0]) or 0]
        logger.warning("%s: the labels %r and %r are the same number, and so one class", path, respelled[0], same)
    if lone := [name for name in labels.names if counts[name] == 1]:
        logger.warning("%s: a single row has the label %s; is it data?", path, ", ".join(map(repr, lone[:5])))


def _labelled_rows(task_class: type[Task], path: str, reading: ReadingConfig, tally: Tally) -> list[TableRow]:
    rows = []
    for row in task_class.rows(path, reading, tally, labelled=True):
        if row.cells["label"].strip():
            rows.append(row)
        else:
            tally.bad_row(f"{row.place}: the label is empty")
    if not rows:
        raise InputError(f"{path}: has no usable row below its header")
    return rows


def _has_other_labels(start: Start, task: Task) -> bool:
    """A stored head is kept only if its classes are the task's."""
    head = start.tensors.get("output_layer_2.weight")
    stored = start.about.get("labels", task.labels.names)
    return stored != task.labels.names or (head is not None and len(head) != len(task.labels))


def _fingerprint(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for array in (
            *(text.ids for text in example.streams.values()),
            *(own.values for own in example.labels.values()),
        ):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]
