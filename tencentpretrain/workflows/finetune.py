"""Fine-tuning: a Task on the one Trainer."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.batch import Batch, Metrics, Terms, metrics_of
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.loading import reload_weights
from tencentpretrain.config import groups
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.run import FinetuneConfig, OptimConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tasks import ClassWeightsConfig
from tencentpretrain.data.example import Drawn, Example, draw
from tencentpretrain.data.loader import ListLoader
from tencentpretrain.data.matches import KEY_LABELS
from tencentpretrain.data.order import Order
from tencentpretrain.data.packing import as_one, pack
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output
from tencentpretrain.inference.predictor import run_examples, with_outputs
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.runtime import distributed
from tencentpretrain.tasks import Task, str2task
from tencentpretrain.tasks.base import Cells, Item, Result
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.training import Job, Trainer
from tencentpretrain.training.run_files import metrics_path
from tencentpretrain.workflows.distillation import Distillation
from tencentpretrain.workflows.holdout import hold_out
from tencentpretrain.workflows.notices import note_export_fault, settle_state
from tencentpretrain.workflows.resume import inheritable
from tencentpretrain.workflows.run_setup import launch, open_run

logger = logging.getLogger(__name__)

# A resumed run takes over every other group. Its model and tokenizer ride apart, and its devices may change.
_APART = (*groups.MODEL, *groups.TOKENIZER, ParallelConfig)
_FEW_UPDATES = 10
_MOST_HEAD_RATE = 30
_LOWER_IS_BETTER = ("loss", "perplexity", "rank")


class TaskTrainer(Trainer):
    """Validates and saves its state after each epoch, and keeps one model."""

    validation_split = "dev"
    validates_at_start = False

    def __init__(self, job: Job, task: Task, items: Mapping[str, list[Item]]) -> None:
        super().__init__(job)
        self.task, self.items = task, items
        asked = task.group(FinetuneConfig).best_metric
        self.metric = _best_metric(task)
        self._keeps_best = "dev" in items and bool(not task.keeps_last or job.config.patience or asked)

    def forward_propagation(self, batch: Batch, model: nn.Module) -> Terms:
        return self.task.forward(batch, model)

    def prepare(self) -> None:
        known = self.progress.start_outputs  # The state keeps them, since a resumed run has other weights.
        for split in filter(self.items.__contains__, self.task.start_splits()):
            items = self.items[split]
            if split not in known:
                logger.info("Scoring the %d %s rows with the starting model", len(items), split)
                known[split] = self.task.start_outputs(items, functools.partial(self._outputs_of, split))
            for item, outputs in zip(items, known[split], strict=True):
                self.task.take_start(item, outputs)

    def training_metrics(self, terms: Terms) -> Metrics:
        return self.task.training_metrics(terms)

    def is_save_due(self) -> bool:
        return self.progress.updates % self.job.order.updates_per_epoch == 0

    def is_validation_due(self) -> bool:
        return self.is_save_due() or super().is_validation_due()

    def evaluate(self, split: str) -> Metrics:
        if split == "test":
            logger.info("Test set evaluation.")
            self.load_saved_model()
        metrics = self.task.score(self.results(split, self.task.condense))
        if "loss" not in metrics:
            batches = self.job.loaders[split].in_order(self.config.batch_size)
            metrics = {"loss": metrics_of(self.engine.measure(batches, self.forward_propagation))["loss"]} | metrics
        return metrics

    def load_saved_model(self) -> None:
        """Put the weights at the output path back into the model."""
        with ledger.own_files():
            reload_weights(self.engine.model, read_checkpoint(self.files.output))

    def results(self, split: str, keep: Callable[[Cells, Any], Any]) -> list[Result]:
        """Run the model on a split, with the ranks sharing the work. `keep` picks what is kept of each output."""
        examples = [(item.cells, example) for item in self.items[split] for example in item.examples]
        return list(with_outputs(self.items[split], iter(self._kept_outputs(split, examples, keep))))

    def _outputs_of(self, split: str, examples: Sequence[Drawn]) -> list[Any]:
        return self._kept_outputs(split, [({}, example) for example in examples], lambda _, output: output)

    def _kept_outputs(
        self, split: str, examples: Sequence[tuple[Cells, Drawn]], keep: Callable[[Cells, Any], Any]
    ) -> list[Any]:
        # Sharded weights need the same passes on every rank, and only the same texts take the same number to write.
        ranks = 1 if self.task.config.decoder and self.engine.shards_weights else distributed.data_size()
        share = ceil_div(len(examples), ranks)
        cells, own = zip(*[*examples[distributed.data_rank() % ranks :: ranks], examples[0]][:share], strict=True)
        with self.engine.evaluating() as model:
            outputs = run_examples(self.task, model, own, self.engine.hardware.device, contextlib.nullcontext)
            is_hidden = None if distributed.is_leader() else True  # None shows it on a terminal only.
            kept = list(map(keep, cells, tqdm(outputs, split, len(own), leave=False, disable=is_hidden, delay=2)))
        turns = zip(*distributed.collect_results(kept)[:ranks], strict=True)
        return [output for turn in turns for output in turn][: len(examples)]

    def score(self, metrics: Metrics) -> float:
        is_lower_better = (
            self.task.lower_is_better if self.metric == self.task.metric else self.metric in _LOWER_IS_BETTER
        )
        return metrics[self.metric] * (-1 if is_lower_better else 1)

    def report_line(self, metrics: Metrics) -> str:
        epoch, done = divmod(self.progress.updates - 1, self.job.order.updates_per_epoch)
        steps = (done + 1) * self.config.accumulation_steps
        line = f"Epoch id: {epoch + 1}, Training steps: {steps}, Avg loss: {metrics['loss']:.3f}"
        return f"{line}, acc: {metrics['acc']:.3f}, margin: {metrics['margin']:.3f}" if "margin" in metrics else line

    def best_path(self) -> Path | None:
        return self.files.output if self._keeps_best else None

    def numbered_path(self, step: int) -> None:
        return None

    def planned_paths(self) -> list[Path]:
        epochs = self.total_updates // self.job.order.updates_per_epoch if self.task.saves_epochs else 0
        of_epochs = (self.files.sibling(f"-ep{epoch}") for epoch in range(1, epochs + 1))
        return [self.files.output, *of_epochs]

    def other_paths(self, is_last: bool) -> list[Path]:
        epochs, rest = divmod(self.progress.updates, self.job.order.updates_per_epoch)
        paths = []
        if is_last and not self._keeps_best:
            paths.append(self.files.output)
        if self.task.saves_epochs and not rest:
            paths.append(self.files.sibling(f"-ep{epochs}"))
        return paths


def finetune(task: str, settings: Settings) -> Path:
    """Fine-tune in as many processes as the settings ask for, and return the path of the metrics."""
    launch(functools.partial(run_task, str2task[task]), settings, prefers_gpu=True)
    return metrics_path(settings["output_model_path"])


def run_task(
    new_task: Callable[[ModelSource, bool], Task], device: torch.device, settings: Settings, keeps_state: bool = False
) -> TaskTrainer:
    """Train in one of the run's processes, and return its Trainer. A run that is one of several `keeps_state`."""
    run = open_run(settings, device)
    files, source, resume_check, engine_class, engine_plan = run
    if engine_plan.shape.pipeline > 1:
        raise InputError("--pipeline_model_parallel_size serves pre-training only; fine-tune with --fsdp")
    with files:
        uses_lora = source.described.use_lora
        if uses_lora and source.checkpoint is None:
            raise InputError("--use_lora needs a --pretrained_model_path to adapt")
        if settings["lora_pretrained_model_path"] and not uses_lora and not files.state:
            logger.info("The adapter is folded in, and all weights are trained; --use_lora would train it further")
        task = new_task(source, True)
        config, optim = settings.build(FinetuneConfig), engine_plan.optim
        if source.checkpoint and not files.state and optim.optimizer == "muon" and not settings.is_typed("optimizer"):
            logger.warning(
                "%s is a recipe for pre-training; leave out --config_path, since the checkpoint carries its model",
                settings.describe("learning_rate"),
            )
        # Tuning a checkpoint in place is common with the original. An adapter would replace its own base, though.
        files.may_replace(config.lora_pretrained_model_path if uses_lora else config.pretrained_model_path)
        with ledger.own_files():
            check_output(files.output, create=False)
        items = _encode_tables(task)
        if "dev" in items:
            settings.mark_needless(["dev_fraction"], "there is a dev table")
        elif config.dev_fraction:
            items |= hold_out(task, items["train"], config.dev_fraction, config.seed)
        task.adapt_to(items)
        examples = {split: [one for item in own for one in item.examples] for split, own in items.items()}
        if task.batch_tokens:  # Each batch is then one example to the loop, so that an epoch has a known length.
            examples["train"] = _packed(examples["train"], task.batch_tokens, config.seed)
            config = dataclasses.replace(config, batch_size=1)
        model_config, about = task.config, source.inherited(task.config) | task.about() | source.base
        run.check_model(model_config)
        note_export_fault(model_config)
        if not files.state and _speeds_up_the_head(task):
            engine_plan = dataclasses.replace(engine_plan, optim=(optim := settings.build(OptimConfig)))
        distillation = Distillation(settings, engine_plan, model_config, task.tokenizer, task.seq_length)
        global_batch = config.batch_size * config.accumulation_steps * distributed.data_size()
        order = Order(len(examples["train"]), global_batch, config.seed, whole_epochs=True)
        if task.batch_tokens and 0 < (updates := config.epochs_num * order.updates_per_epoch) < _FEW_UPDATES:
            logger.warning("The run has only %d updates, some to warm up; lower --batch_tokens, or add epochs", updates)
        fixed_splits = ["train", "dev", "test"] if "test" in task.start_splits() else ["train", "dev"]
        identity = {
            **{f"{split} set": _fingerprint(task, items.get(split, ())) for split in fixed_splits},
            "task": task.name,
            "set of labels": about.get("labels"),
            "batch_tokens": task.batch_tokens,
            "best_metric": _best_metric(task),
            "class_weights": task.group(ClassWeightsConfig).class_weights,
            **distillation.identity,
            **resume_check.of(order, optim, model_config),
        }
        resume_check.check(identity, unsaid={"best_metric": task.metric, "class_weights": "none"})
        build_model = functools.partial(task.new_model, is_resumed=files.state is not None)
        if "dev" not in items:
            settings.mark_needless(["eval_steps", "patience", "best_metric"], "there is no --dev_path")
        settings.log_needless()
        own_groups = [settings.build(kind) for kind in settings.kinds if kind not in _APART]
        job = Job(
            config=config,
            optim=optim,
            engine=engine_class(engine_plan, build_model, pretraining=False),
            files=files,
            order=order,
            total_steps=config.epochs_num * order.updates_per_epoch * config.accumulation_steps,
            loaders={
                split: ListLoader(own, task.seq_length, split == "train", task.reads != ("text",))
                for split, own in examples.items()
            },
            about=about,
            settings=inheritable(model_config, *own_groups),
            identity=identity,
            teacher=distillation.teacher(),
        )
        trainer = TaskTrainer(job, task, items)
        if config.epochs_num:
            trainer.train()
        else:
            trainer.score_untrained()
        if trainer.progress.finished and not keeps_state:
            settle_state(files, config.remove_state)
        return trainer


def _speeds_up_the_head(task: Task) -> bool:
    """A class's own weights learn only from its share of the rows, so at the body's rate many classes learn too late.

    The original's commands keep the original's rates, and so does any command that states one.
    """
    settings, classes_num = task.settings, task.config.labels_num or 0
    if not isinstance(task, ClassifierTask) or task.has_general_head:
        return False
    is_new = task.class_layer not in task.source.tensors or not task.keeps_stored_head()
    has_rates = any(
        settings.source_of(name) > Source.DEFAULT for name in ("learning_rate", "head_lr_mult", "optimizer")
    )
    if not (task.config.huggingface_type and is_new and classes_num > 2) or has_rates:
        return False
    settings.add(Source.DERIVED, {"head_lr_mult": min(classes_num, _MOST_HEAD_RATE)}, task.source.stored[0])
    logger.info("The new head of %d classes learns at --head_lr_mult %g", classes_num, settings["head_lr_mult"])
    return True


def _best_metric(task: Task) -> str:
    name, known = task.group(FinetuneConfig).best_metric or task.metric, [task.metric, *task.other_metrics, "loss"]
    if name == "macro_f1" and task.mean_f1 is not None and task.mean_f1 in known:
        return task.mean_f1
    if name not in known:
        raise InputError(f"--best_metric {name}: {task.name} is scored by {', '.join(dict.fromkeys(known))}")
    return name


def _encode_tables(task: Task) -> dict[str, list[Item]]:
    tables, items = task.tables(), {}
    task.learn(tables)
    for split, table in tables.items():
        items[split] = list(task.items(table.rows, table.tally))
        table.tally.log(table.name)
        if not any(item.examples for item in items[split]):
            raise InputError(f"{table.name}: has no usable row")
    return items


def _packed(examples: list[Drawn], budget: int, seed: int) -> list[Drawn]:
    """A batch is joined only when it is drawn, since its examples' labels may not be known yet."""
    batches = pack([draw(example, None) for example in examples], budget, seed)
    logger.info("The %d training examples fill %d batches of up to %d tokens", len(examples), len(batches), budget)
    return [functools.partial(lambda batch, _: as_one(batch), batch) for batch in batches]


def _fingerprint(task: Task, items: Iterable[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        for drawn in item.examples:
            if not isinstance(drawn, Example) and not task.defers_examples:
                digest.update(repr(item.cells).encode(errors="replace"))
                continue
            example = draw(drawn, None)
            texts = (text.ids for name in example.streams for text in example.texts(name))
            labels = (own.values for name, own in example.labels.items() if name not in KEY_LABELS)
            for array in (*texts, *labels):
                digest.update(array.tobytes())
    return digest.hexdigest()[:16]
