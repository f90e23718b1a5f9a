"""Fine-tuning: a Task on the one Trainer."""

import contextlib
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import nn

from tencentpretrain.batch import Batch, Terms
from tencentpretrain.batch.metrics import Metrics, metrics_of
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.loading import reload_weights
from tencentpretrain.config import OptimConfig, groups
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.run import FinetuneConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Example
from tencentpretrain.data.loader import ListLoader
from tencentpretrain.data.order import Order
from tencentpretrain.engines.choice import EngineChoice
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.inference.predictor import run_examples, with_outputs
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.launch import launch
from tencentpretrain.tasks import Task, str2task
from tencentpretrain.tasks.base import Item, Result
from tencentpretrain.training import Job, Trainer
from tencentpretrain.training.run_files import RunFiles
from tencentpretrain.workflows.resume import ResumeCheck, inheritable

logger = logging.getLogger(__name__)

# A resumed run takes over every other group. Its model and tokenizer ride apart, and its devices may change.
_APART = (*groups.MODEL, *groups.TOKENIZER, ParallelConfig)


class TaskTrainer(Trainer):
    """Validates and saves its state after each epoch, and keeps one model."""

    validation_split = "dev"
    validates_at_start = False

    def __init__(self, job: Job, task: Task, items: Mapping[str, list[Item]]) -> None:
        super().__init__(job)
        self.task, self.items = task, items
        self._keeps_best = "dev" in items and (not task.keeps_last or job.config.patience is not None)

    def forward_propagation(self, batch: Batch, model: nn.Module) -> Terms:
        return self.task.forward(batch, model)

    def is_save_due(self) -> bool:
        return self.progress.updates % self.job.order.updates_per_epoch == 0

    def is_validation_due(self) -> bool:
        return self.is_save_due() or super().is_validation_due()

    def evaluate(self, split: str) -> Metrics:
        if split == "test":
            logger.info("Test set evaluation.")
            self.load_saved_model()
        metrics = self.task.score(self.results(split))
        if "loss" not in metrics:
            batches = self.job.loaders[split].in_order(self.config.batch_size)
            metrics = {"loss": metrics_of(self.engine.measure(batches, self.forward_propagation))["loss"]} | metrics
        return metrics

    def load_saved_model(self) -> None:
        reload_weights(self.engine.model, read_checkpoint(self.files.output))

    def results(self, split: str) -> list[Result]:
        examples = [example for item in self.items[split] for example in item.examples]
        # Sharded weights need the same passes on every rank, and only the same texts take the same number to write.
        ranks = 1 if self.task.target == "lm" and self.engine.shards_weights else distributed.size()
        share = math.ceil(len(examples) / ranks)
        own = [*examples[distributed.rank() % ranks :: ranks], examples[0]][:share]
        with self.engine.evaluating() as model:
            outputs = list(run_examples(self.task, model, own, self.engine.hardware.device, contextlib.nullcontext))
        turns = zip(*distributed.collect(outputs)[:ranks], strict=True)
        return list(with_outputs(self.items[split], (output for turn in turns for output in turn)))

    def score(self, metrics: Metrics) -> float:
        return metrics[self.task.metric] * (-1 if self.task.lower_is_better else 1)

    def report_line(self, metrics: Metrics) -> str:
        epoch, done = divmod(self.progress.updates - 1, self.job.order.updates_per_epoch)
        steps = (done + 1) * self.config.accumulation_steps
        return f"Epoch id: {epoch + 1}, Training steps: {steps}, Avg loss: {metrics['loss']:.3f}"

    def best_path(self) -> Path | None:
        return self.files.output if self._keeps_best else None

    def numbered_path(self, step: int) -> None:
        return None

    def other_paths(self, is_last: bool) -> list[Path]:
        epochs, rest = divmod(self.progress.updates, self.job.order.updates_per_epoch)
        of_epoch = [self.files.sibling(f"-ep{epochs}")] * (self.task.saves_epochs and not rest)
        return [self.files.output] * (is_last and not self._keeps_best) + of_epoch


def finetune(task: str, settings: Settings) -> None:
    launch(functools.partial(_worker, str2task[task]), settings, prefers_gpu=True)


def _worker(task_class: type[Task], device: torch.device, settings: Settings) -> None:
    run_task(task_class, device, settings)


def run_task(new_task: Callable[[ModelSource, bool], Task], device: torch.device, settings: Settings) -> TaskTrainer:
    """One run, in one of its processes."""
    with RunFiles(settings) as files:
        source = ModelSource(settings, settings["pretrained_model_path"], files.state)
        engine = EngineChoice(settings, device)
        run = ResumeCheck(settings, files.state)
        if settings["use_lora"] and source.checkpoint is None:
            raise InputError("--use_lora needs a --pretrained_model_path to adapt")
        task = new_task(source, True)
        config, optim = settings.build(FinetuneConfig), settings.build(OptimConfig)
        if source.checkpoint and not files.state and optim.optimizer == "muon" and not settings.is_typed("optimizer"):
            logger.warning(
                "%s is a recipe for pre-training; leave out --config_path, since the checkpoint carries its model",
                settings.describe("learning_rate"),
            )
        # Tuning a checkpoint in place is common with the original. An adapter would replace its own base, though.
        in_place = {config.pretrained_model_path} if not settings["use_lora"] else {config.lora_pretrained_model_path}
        check_output(files.output, set(settings.inputs_besides("output_model_path")) - in_place)
        items = _encode_tables(task)
        examples = {split: [one for item in own for one in item.examples] for split, own in items.items()}
        model_config, about = task.config, task.about() | source.base
        global_batch = config.batch_size * config.accumulation_steps * distributed.size()
        order = Order(len(examples["train"]), global_batch, config.seed, whole_epochs=True)
        identity = {
            **{f"{split} set": _fingerprint(items.get(split, ())) for split in ("train", "dev")},
            "task": task.name,
            "set of labels": about.get("labels"),
            **run.of(order, optim, model_config),
        }
        run.check(identity)
        build_model = functools.partial(task.new_model, is_resumed=files.state is not None)
        settings.mark_needless(["eval_steps", "patience"] * ("dev" not in items), "there is no --dev_path")
        settings.log_needless()
        job = Job(
            config=config,
            optim=optim,
            engine=engine.start(build_model, optim, pretraining=False),
            files=files,
            order=order,
            total_steps=config.epochs_num * order.updates_per_epoch * config.accumulation_steps,
            loaders={
                split: ListLoader(own, task.seq_length, split == "train", task.reads != ("text",))
                for split, own in examples.items()
            },
            about=about,
            settings=inheritable(
                model_config, *map(settings.build, (kind for kind in settings.kinds if kind not in _APART))
            ),
            identity=identity,
        )
        trainer = TaskTrainer(job, task, items)
        trainer.train() if config.epochs_num else trainer.score_untrained()
        return trainer


def _encode_tables(task: Task) -> dict[str, list[Item]]:
    tables, items = task.tables(), {}
    task.learn(tables)
    for split, table in tables.items():
        items[split] = list(task.items(table.rows, table.tally))
        table.tally.log(table.name)
        if not any(item.examples for item in items[split]):
            raise InputError(f"{table.name}: has no usable row")
    return items


def _fingerprint(items: Iterable[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        for example in item.examples:
            if not isinstance(example, Example):
                digest.update(repr(item.cells).encode(errors="replace"))
                continue
            texts = (text.ids for name in example.streams for text in example.texts(name))
            for array in (*texts, *(own.values for own in example.labels.values())):
                digest.update(array.tobytes())
    return digest.hexdigest()[:16]
