"""The training loop.

A step is one batch in one process, as in the original; an update is `accumulation_steps` of them. Everything that an
update does follows from the seed and its number, so a resumed run repeats an unbroken one bit for bit.
"""

import contextlib
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import nn
from tqdm import tqdm

from tencentpretrain.arithmetic import ceil_div
from tencentpretrain.batch import Batch, LossTerm, Metrics, Terms, add_terms, metrics_of
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.state import Progress
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.engines.base import Outcome
from tencentpretrain.engines.prepare import CompileClock
from tencentpretrain.errors import Diverged, Interrupted
from tencentpretrain.files import ledger
from tencentpretrain.optim import Schedule
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.shards import full_shape
from tencentpretrain.runtime.signals import StopRequest
from tencentpretrain.training.feed import Deal, deal_examples, deal_tokens
from tencentpretrain.training.flops import FlopCounter
from tencentpretrain.training.job import Job
from tencentpretrain.training.prefetch import prefetch, workers_for
from tencentpretrain.training.run_files import Saves
from tencentpretrain.training.saver import Saver
from tencentpretrain.training.time_left import TimeLeft

logger = logging.getLogger(__name__)

_DROPOUT_STREAM = 1  # Keeps dropout's seeds apart from the data's.


class Trainer:
    """Runs a Job. Subclasses say what the terms are and how they are reported; none overrides `train`."""

    log_fields: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The metrics that follow the loss in a log line, each with its caption."""
    perplexity_of: ClassVar[tuple[str, ...]] = ()
    """The token-level losses whose mean gives the perplexity."""
    unit = "tokens"
    validation_split = "valid"
    validates_at_start = True

    def __init__(self, job: Job) -> None:
        self.job, self.config, self.engine, self.files = job, job.config, job.engine, job.files
        self.total_updates = ceil_div(job.total_steps, job.config.accumulation_steps)
        self.schedule = Schedule(job.optim, self.total_updates)
        self.progress = Progress()
        self.window: Terms = {}  # Since the last report.
        self._outcome: Outcome | None = None
        self._saver = Saver(job, self.numbered_path)
        self._unsaved_best: list[Path] = []  # It waits, to be one save with any other of its step.
        self._flops = FlopCounter(job.engine.model)
        self._compile_clock = CompileClock(job.engine.tuning)
        if (state := job.files.state) is not None:
            self.progress = state.progress
            self.window = {name: LossTerm.of(*numbers) for name, numbers in state.window.items()}
            distributed.together(lambda: self.engine.resume(state))
            logger.info("Resuming from %s at step %d", state.path, self.step)

    @property
    def step(self) -> int:
        """How many batches each process has trained on."""
        return self._step_after(self.progress.updates)

    def forward_propagation(self, batch: Batch, model: nn.Module) -> Terms:
        """Return the loss terms of one batch."""
        return model(batch)

    def train(self) -> None:
        """Run the remaining updates, reporting, validating and saving on the way."""
        stop_at = self.config.stop_at_step or math.inf
        with self._saver:
            self._begin()
            if self.progress.updates >= self.total_updates or self.step >= stop_at or self._is_out_of_patience:
                self._replace_lost_checkpoints()
                logger.info("Nothing to do: the run is already at step %d of %d", self.step, self.job.total_steps)
            else:
                self._train_until(stop_at)

    def _train_until(self, stop_at: float) -> None:
        self.progress.finished = False
        parameters = sum(full_shape(parameter).numel() for parameter in self.engine.model.parameters())
        ranks = f", in {distributed.size()} processes" if distributed.size() > 1 else ""
        logger.info("Training a model of %s parameters on %s%s", f"{parameters:,}", self.engine.hardware, ranks)
        self._compile_clock.announce()
        is_hidden = None if distributed.is_leader() else True  # None shows it on a terminal only.
        bar = tqdm(total=self.job.total_steps, initial=self.step, unit="step", disable=is_hidden, leave=False)
        workers = workers_for(self.config.loader_workers, self.job.loaders["train"], self.engine.hardware.device)
        feed = prefetch(self._batches_of, self._deals(), workers)
        time_left = TimeLeft(int(min(stop_at, self.job.total_steps)))
        with StopRequest() as stop, bar, self._naming_the_step(), contextlib.closing(feed):
            if self.validates_at_start and self.progress.updates == 0:
                self._validate()
            self._saver.save_checkpoints(self._take_unsaved_best())
            self._saver.wait()  # The loader's workers are about to be forked.
            while self.progress.updates < self.total_updates:
                self._update(feed)
                self._saver.check()
                bar.update(self.step - bar.n)
                is_last = self.progress.updates == self.total_updates
                if reports := is_last or self._has_crossed(self.config.report_steps):
                    self._report()
                time_left.note(self.step, may_log=reports)
                if is_last or self.is_validation_due():
                    self._validate()
                if self._is_out_of_patience and not is_last:
                    logger.info("Stopping early: %d validations brought no better score", self.config.patience)
                    is_last = True
                signal_number = int(distributed.largest(stop.signal_number))  # One rank's signal stops all.
                stopping = not is_last and bool(signal_number or self.step >= stop_at)
                self._save_if_due(is_last, stopping)
                if stopping or is_last:
                    break
            self._saver.wait()
            if stopping:
                self._announce_stop(signal_number)

    def score_untrained(self) -> None:
        """Validate and save in place of `train`, for a run of no steps."""
        with self._saver:
            self._begin()
            self._validate()
            self._save_if_due(is_last=True, stopping=False)

    # What fine-tuning does differently.

    def prepare(self) -> None:
        """Do what must precede any step or validation in this process."""

    def is_validation_due(self) -> bool:
        """Whether to validate after the latest update."""
        return self.config.eval_steps is not None and self._has_crossed(self.config.eval_steps)

    def is_save_due(self) -> bool:
        """Whether to save the state besides every --save_checkpoint_steps."""
        return False

    def evaluate(self, split: str) -> Metrics:
        """Score a held-out split, and log the result."""

        def measure(loader: DataLoader) -> Terms:
            return self.engine.measure(loader.in_order(self.config.batch_size), self._forward)

        metrics, _ = self.score_held_out(self.job.loaders[split], measure, self.engine.model.config)
        perplexity = f"| perplexity: {metrics['perplexity']:.2f}" if "perplexity" in metrics else ""
        bpb = f"| bpb: {metrics['bpb']:.4f}" if "bpb" in metrics else ""
        loss = f"| loss {metrics['loss']:7.4f}"
        logger.info(f"| {split} at step {self.step}{loss}{self._fields(metrics)}{perplexity}{bpb}")
        if self.job.loaders[split].sources:
            names = [name for name in metrics if name.startswith("loss_") and name not in dict(self.log_fields)]
            logger.info("| %s by dataset%s", split, "".join(f"| {name}: {metrics[name]:.4f}" for name in names))
        return metrics

    @classmethod
    def score_held_out(
        cls, loader: DataLoader, measure: Callable[[DataLoader], Terms], model: ModelConfig
    ) -> tuple[Metrics, Terms]:
        """Return a held-out split's metrics, with the loss of each source of a mixture, and its summed terms."""
        each = {name: measure(source) for name, source in loader.sources.items() if len(source)}
        terms = functools.reduce(add_terms, each.values()) if each else measure(loader)
        metrics = cls.held_out_metrics(terms, model)
        if "perplexity" in metrics and (size := loader.label_bytes()):
            metrics["bpb"] = terms["lm"].total.item() / math.log(2) / size
        for name, own in each.items():
            key = f"loss_{name}"
            while key in metrics:  # A file may be named as a term is, such as mlm.pt.
                key += "_data"
            metrics[key] = cls.metrics(own, model)["loss"]
        return metrics, terms

    @classmethod
    def metrics(cls, terms: Terms, model: ModelConfig) -> Metrics:
        """Turn summed terms into the numbers that are logged."""
        return metrics_of(terms)

    @classmethod
    def held_out_metrics(cls, terms: Terms, model: ModelConfig) -> Metrics:
        """Return the same for a held-out split, with the perplexity where there is one."""
        metrics = cls.metrics(terms, model)
        if cls.perplexity_of and not model.label_smoothing:  # A smoothed loss is no log-likelihood.
            token_loss = sum(metrics[name] for name in cls.perplexity_of) / len(cls.perplexity_of)
            metrics["perplexity"] = math.exp(min(token_loss, 700))
        return metrics

    def training_metrics(self, terms: Terms) -> Metrics:
        """Return the same for the steps since the last report."""
        return self.metrics(terms, self.engine.model.config)

    def score(self, metrics: Metrics) -> float:
        """Rank a validation: higher is better."""
        return -metrics["loss"]

    def report_line(self, metrics: Metrics) -> str:
        """Spell the log line for the steps since the last one."""
        position = f"| {self.step:8d}/{self.job.total_steps:8d} steps"
        speed = f"| {metrics['tokens_per_second']:8.2f} {self.unit}/s"
        return f"{position}{speed}| loss {metrics['loss']:7.2f}{self._fields(metrics)}"

    def best_path(self) -> Path | None:
        """Name the checkpoint of the best validation, if one is kept."""
        return self.files.sibling("-best")

    def numbered_path(self, step: int) -> Path | None:
        """Name the checkpoint of a step, if one is kept."""
        return self.files.sibling(f"-{step}")

    def other_paths(self, is_last: bool) -> list[Path]:
        """List where else the weights go when the state is saved."""
        return []

    def planned_paths(self) -> list[Path]:
        """List the checkpoints that the run is going to write, or at least those of them that exist."""
        config, last = self.config, self.job.total_steps
        coming = {step: path for step, path in self.files.numbered().items() if self.step < step <= last}
        paths = [
            path
            for step, path in coming.items()
            if step % config.save_checkpoint_steps == 0 or step in (last, config.stop_at_step)
        ]
        if self.validation_split in self.job.loaders and (best := self.best_path()):
            paths.append(best)
        return paths

    # The parts of the loop.

    def _begin(self) -> None:
        saves = Saves(self.planned_paths(), are_numbered=self.numbered_path(self.step) is not None)
        self.files.begin(self.progress, self.config.tensorboard_dir, saves)
        self.prepare()
        best = self.best_path()
        if best and self.progress.best_score is not None and not _exists(best):
            logger.warning(
                "%s is gone, so the weights of step %d take its place; they may score lower", best, self.step
            )
            self.progress.best_score = self.score(self.evaluate(self.validation_split))
            self._saver.save_checkpoints([best])
        elif best and self.progress.best_score is not None:
            _check_whole(best)

    def _replace_lost_checkpoints(self) -> None:
        """A run with nothing left to do must still end with its model, whose weights the state has."""
        for path in (self.numbered_path(self.step), *self.other_paths(self.progress.finished)):
            if path and not _exists(path):
                logger.warning("%s is gone, so it is saved again from the state", path)
                self._saver.save_checkpoints([path])
            elif path:
                _check_whole(path)

    def _deals(self) -> Iterator[Deal]:
        job, budget = self.job, self.job.batch_tokens
        filled = deal_tokens(job.order, job.loaders["train"], budget or 0, self.progress.examples)
        for update in range(self.progress.updates, self.total_updates):
            count = (self._step_after(update + 1) - self._step_after(update)) * distributed.data_size()
            if budget:
                yield list(islice(filled, count))
            else:
                yield deal_examples(job.order, self.config.batch_size, update, count)

    def _batches_of(self, deal: Deal) -> list[Batch]:
        return list(self.job.loaders["train"].dealt_batches(deal, self.config.seed))

    def _forward(self, batch: Batch, model: nn.Module) -> Terms:
        return self.forward_propagation(self.job.loaders["train"].finish(batch), model)

    def _taught_forward(self, batch: Batch, model: nn.Module) -> Terms:
        """Only training has the teacher, so that a validation loss compares with that of any other run."""
        return self._forward(self.job.teacher.teach(batch) if self.job.teacher else batch, model)

    def _update(self, feed: Iterator[tuple[Deal, list[Batch]]]) -> None:
        started, progress, update = time.perf_counter(), self.progress, self.progress.updates
        steps, (deal, batches) = self._step_after(update + 1) - self.step, next(feed)
        rank, ranks = distributed.data_rank(), distributed.data_size()
        seeds = np.random.SeedSequence(self.config.seed, spawn_key=(_DROPOUT_STREAM, update))
        own_seeds = seeds.generate_state(steps * ranks)[rank::ranks][: len(batches)].tolist()
        outcome = self.engine.update(batches, own_seeds, self._taught_forward, self.schedule(update), update + 1)
        work = distributed.add_up([sum(batch.tokens for batch in batches), sum(map(self._flops, batches))])
        compiling_seconds = self._compile_clock.lap()
        progress.seconds += time.perf_counter() - started - compiling_seconds
        self._settle()  # The update before, so that a GPU always has work queued.
        self._outcome, progress.updates = outcome, update + 1
        progress.examples += sum(map(len, deal))
        progress.tokens += int(work[0])
        progress.flops += work[1]
        if self.engine.hardware.device.type == "cpu":
            self._settle()

    def _settle(self) -> None:
        """Wait for the latest update, and stop if it diverged. Whatever reads its results calls this first."""
        if self._outcome is not None:
            started = time.perf_counter()
            self.window, self._outcome = add_terms(self.window, self._outcome.terms()), None
            self.progress.seconds += time.perf_counter() - started

    def _report(self) -> None:
        self._settle()
        progress, seconds = self.progress, self.progress.seconds - self.progress.reported_seconds
        metrics = self.training_metrics(self.window)
        metrics["lr"] = self.schedule(progress.updates - 1)
        metrics["tokens_per_second"] = (progress.tokens - progress.reported_tokens) / seconds
        if peak := self.config.peak_tflops or self.engine.hardware.peak_tflops:
            metrics["mfu"] = progress.flops / seconds / (1e12 * peak * distributed.size())
        progress.flops = 0
        logger.info(self.report_line(metrics))
        self._record("train", metrics)
        progress.reported_tokens, progress.reported_seconds, self.window = progress.tokens, progress.seconds, {}

    def _validate(self) -> None:
        if self.validation_split not in self.job.loaders:
            return
        self._settle()
        metrics = self.evaluate(self.validation_split)
        self._record(self.validation_split, metrics)
        if self.progress.best_score is None or self.score(metrics) > self.progress.best_score:
            if path := self.best_path():
                self._unsaved_best = [path]
            self.progress.best_score, self.progress.stale_validations = self.score(metrics), 0
        else:
            self.progress.stale_validations += 1

    @property
    def _is_out_of_patience(self) -> bool:
        return self.progress.stale_validations >= (self.config.patience or math.inf)

    def _record(self, split: str, metrics: Metrics) -> None:
        if not math.isfinite(metrics["loss"]):
            raise Diverged(f"the {split} loss is not finite")
        if matrix := metrics.pop("confusion", None):  # A row of metrics holds only numbers.
            self.progress.confusion = {"split": split, "step": self.step, "matrix": matrix}
        totals = {"tokens": self.progress.tokens, "seconds": self.progress.seconds}
        self.files.record(self.progress, {"split": split, "step": self.step, **metrics, **totals})

    def _save_if_due(self, is_last: bool, stopping: bool) -> None:
        # Until the next update the weights stay as they are, so they serve a checkpoint due at any step before it.
        interval = self.config.save_checkpoint_steps
        next_save_step = ceil_div(self.step, interval) * interval
        steps = {next_save_step} if next_save_step < self._step_after(self.progress.updates + 1) else set()
        if is_last or stopping:
            steps.add(self.step)
        paths = self._take_unsaved_best()
        if not steps and not self.is_save_due():
            self._saver.save_checkpoints(paths)
            return
        self._settle()
        for step in sorted(steps):
            if (path := self.numbered_path(step)) and distributed.collect(ledger.is_input(path))[0]:
                logger.warning("%s is an input of this run, so only the state holds the weights of this step", path)
            elif path:
                paths.append(path)
                self.progress.checkpoints.append(step)
        self._saver.begin_state([*paths, *self.other_paths(is_last)])
        if is_last and "test" in self.job.loaders:
            self._saver.wait()  # The test may load other weights.
            self._record("test", self.evaluate("test"))
        self.progress.finished = is_last
        self._saver.finish_state(self.progress, self.window)

    def _take_unsaved_best(self) -> list[Path]:
        paths, self._unsaved_best = self._unsaved_best, []
        return paths

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            advice = "nothing more was saved; try a lower --learning_rate, or --max_grad_norm 1"
            raise Diverged(f"step {self.step}: {error}; {advice}") from error

    def _announce_stop(self, signal_number: int) -> None:
        message = f"saved at step {self.step}; --resume continues from there"
        if signal_number:
            raise Interrupted(f"stopped by {signal.Signals(signal_number).name} and {message}", signal_number)
        logger.info("Stopped as asked and %s", message)

    def _step_after(self, updates: int) -> int:
        return min(updates * self.config.accumulation_steps, self.job.total_steps)

    def _has_crossed(self, interval: int) -> bool:
        """Whether the latest update reached a multiple of `interval` steps."""
        return self.step // interval > self._step_after(self.progress.updates - 1) // interval

    def _fields(self, metrics: Metrics) -> str:
        fields = [*self.log_fields, *((name, f"{name}:") for name in metrics if name.startswith("top"))]
        return "".join(f"| {caption} {metrics[name]:.3f}" for name, caption in fields)


def _exists(path: Path) -> bool:
    """All ranks must act alike, so the leader's answer counts."""
    return distributed.collect(path.exists())[0]


def _check_whole(path: Path) -> None:
    """A resumed run may never write this checkpoint again, and must not pass a damaged one off as its result."""
    with ledger.own_files():
        distributed.on_leader(lambda: read_checkpoint(path))
