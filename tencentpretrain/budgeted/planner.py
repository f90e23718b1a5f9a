"""Work out the plan: choose a size, make the tokenizer and the dataset, and fit the run's length to the budget."""

import dataclasses
import logging
import math
import time

from tencentpretrain.budgeted import rule
from tencentpretrain.budgeted.describe import Facts, describe, facts_of
from tencentpretrain.budgeted.devices import find_devices
from tencentpretrain.budgeted.outputs import Outputs
from tencentpretrain.budgeted.plan import DECIDING, Plan
from tencentpretrain.budgeted.start import find_start
from tencentpretrain.budgeted.steps import Flags, Step, step_of
from tencentpretrain.budgeted.text import Request
from tencentpretrain.budgeted.timing import Pace, guess_tokens_per_second, rehearse
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.settings import read_model_config
from tencentpretrain.data.store import Dataset
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.runtime.logs import quiet
from tencentpretrain.tools.vocabularies import build_vocabulary
from tencentpretrain.workflows.preprocess import preprocess
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

logger = logging.getLogger(__name__)

_LENGTHS = ("total_steps", "epochs_num", "total_tokens")
_BPE_BYTES_PER_WORD = 1000  # More text hardly changes the merges.
_TRAINING_SHARE = 0.85  # Of the time that is left when the size is chosen.
_GUESSED_ACTIVATIONS = 2**17  # Tokens times width.
_REHEARSAL_SHARE, _LEAST_REHEARSED, _MOST_REHEARSED = 0.03, 4, 200
_MARGIN, _FEW_EPOCHS = 1.2, 1.5
_VALIDATION_COST = 0.4  # Of a token, beside training on it.
_VALIDATION_SHARE, _MOST_VALIDATIONS = 0.03, 20
_REPORTS, _SECONDS_BETWEEN_SAVES, _LEAST_SAVES = 25, 900, 4
_FINISHING_SECONDS = 2  # The report, the export and the exit, once their libraries are loaded.


class Planner:
    """Plans a run to `outputs`. All that it writes goes to `scratch`, so a refusal leaves an earlier result alone."""

    def __init__(self, request: Request, outputs: Outputs, scratch: Outputs) -> None:
        self.settings, self.budget, self.text, self.started = request
        self.outputs, self.scratch = outputs, scratch
        self.devices, self.start = find_devices(self.settings), find_start(self.settings)
        self.kind = self.start.kind

    def plan(self) -> Plan:
        """Prepare the data, rehearse the run, and return its plan."""
        size, tokens = self._choose_size()
        preparation = self._prepare_data(size)
        pretrain = self._pretrain_step(size, tokens)
        facts = self._inspect(pretrain)
        pace = self._rehearse(pretrain, facts, tokens)
        pretrain, seconds = self._fit_length(pretrain, facts, pace)
        facts = self._inspect(pretrain)
        steps = [*preparation, pretrain.plus(dataset_path=self.outputs.dataset, output_model_path=self.outputs.model)]
        lines = describe(facts, self.kind, self.devices, seconds, self._advice(facts), self.outputs, steps)
        return Plan({name: self.settings[name] for name in DECIDING} | {"kind": self.kind}, pretrain.flags, lines)

    def _seconds_left(self) -> float:
        return (self.budget.seconds or math.inf) - (time.monotonic() - self.started)

    def _choose_size(self) -> tuple[rule.Size, float]:
        """Return the size, and about how many tokens the budget buys at it."""
        depth, model, tokens = self.settings["depth"], self.start.model, self.budget.tokens
        deepest = rule.largest_size(self.kind, rule.tokens_in(self.text.all_bytes)).depth
        if model is not None:
            size = min(rule.SIZES, key=lambda one: abs(one.width - model.require("hidden_size")))
            return size, tokens or self._affordable_tokens(size)
        if depth:
            return rule.Size(depth), tokens or self._affordable_tokens(rule.Size(depth))
        if tokens:
            return rule.Size(min(deepest, rule.size_for_tokens(tokens).depth)), tokens
        # A larger model uses the machine better, so each guess is timed again until one comes back.
        size, timed = rule.Size(min(deepest, 2)), dict[rule.Size, float]()
        while size not in timed:
            timed[size] = self._affordable_tokens(size)
            size = rule.Size(min(deepest, rule.size_for_work(timed[size] * size.weights).depth))
        return size, timed[size]

    def _affordable_tokens(self, size: rule.Size) -> float:
        model = self.start.model or read_model_config(f"train/{self.kind}", **size.flags)
        if not self.settings["pretrained_model_path"] or not model.vocab_size:
            model = dataclasses.replace(model, vocab_size=self._vocabulary(size))
        model = dataclasses.replace(model, target=(rule.PROCESSORS[self.kind],))
        row_length = self._row_length(size)
        rows = self._batch_flags(size, size.best_tokens)["batch_size"]
        if self.devices.hardware.device.type == "cpu":  # More would only take longer to time.
            rows = min(rows, math.ceil(_GUESSED_ACTIVATIONS / row_length / size.width))
        speed = guess_tokens_per_second(model, self.devices.hardware, row_length, rows) * self.devices.speed_up
        return max(rule.LEAST_TOKENS, speed * _TRAINING_SHARE * self._seconds_left())

    def _vocabulary(self, size: rule.Size) -> int:
        return self.settings["vocab_size"] or size.vocabulary(self.text.bytes)

    def _row_length(self, size: rule.Size) -> int:
        if self.settings.is_given("seq_length"):
            return self.settings["seq_length"]
        longest = self.start.model.max_seq_length if self.start.model else size.row_length
        return min(size.row_length, longest, self.text.longest_row)

    def _batch_flags(self, size: rule.Size, tokens: float) -> Flags:
        if self.settings.is_given("batch_size"):
            return {"batch_size": self.settings["batch_size"]}
        layers = self.start.model.require("layers_num") if self.start.model else size.depth
        rows = rule.update_tokens(tokens) / self._row_length(size)
        if self.settings.is_given("accumulation_steps"):
            return {"batch_size": max(1, round(rows / self.devices.ranks / self.settings["accumulation_steps"]))}
        return self.devices.batch_flags(rows, self._row_length(size), layers, size.width)

    def _prepare_data(self, size: rule.Size) -> list[Step]:
        """Make the tokenizer and the dataset, and return the steps that would make them in their final place."""
        settings, steps, tokenizer = self.settings, [], self.start.tokenizer
        if not tokenizer:
            entries = self._vocabulary(size)
            chosen = {"delimiter": "bpe", "vocab_size": entries, "workers_num": self.text.processes, **self.text.flags}
            if self.text.all_bytes > _BPE_BYTES_PER_WORD * entries:
                chosen["max_text_bytes"] = _BPE_BYTES_PER_WORD * entries
            step = step_of("build_vocab", settings, chosen)
            with quiet():  # What it has to say of the corpus, the next step says too.
                step.plus(output_path=self.scratch.tokenizer).run(build_vocabulary, settings.in_memory)
            steps.append(step.plus(output_path=self.outputs.tokenizer))
        rows = {"data_processor": rule.PROCESSORS[self.kind], "seq_length": self._row_length(size)}
        chosen = rows | {"full_sentences": True, "processes_num": self.text.processes, **self.text.flags}
        step = step_of("preprocess", settings, chosen)

        def writing_to(outputs: Outputs) -> Step:
            return step.plus(**(tokenizer or {"vocab_path": outputs.tokenizer}), dataset_path=outputs.dataset)

        with quiet(logging.WARNING):
            writing_to(self.scratch).run(preprocess, settings.in_memory)
        return [*steps, writing_to(self.outputs)]

    def _pretrain_step(self, size: rule.Size, tokens: float) -> Step:
        """Choose all but the run's length, for a run of about so many tokens."""
        settings, chosen = self.settings, Flags()
        with ledger.own_files():
            corpus_tokens = len(Dataset(self.scratch.dataset).tokens)
        epochs = min(tokens / corpus_tokens, rule.MOST_EPOCHS[self.kind])
        tokens = epochs * corpus_tokens
        is_pretrained = settings["pretrained_model_path"] is not None
        if self.start.model is None:
            chosen |= {"config_path": f"train/{self.kind}", **size.flags, "max_seq_length": self._row_length(size)}
        else:
            chosen |= {"target": (rule.PROCESSORS[self.kind],)}
        if settings.is_given("hidden_size") and self.start.model is None:
            chosen["emb_size"] = settings["hidden_size"]
        is_ours = self.start.model is None and not settings.build(ParallelConfig).uses_deepspeed
        optimizer = settings["optimizer"] if settings.is_given("optimizer") else None
        if optimizer == "muon" or (optimizer is None and is_ours):
            chosen |= rule.muon_recipe(self.kind, size.width, tokens, epochs)
        else:
            chosen |= rule.adamw_recipe(size.width, is_pretrained)
        chosen |= self._batch_flags(size, tokens) | self.devices.flags | {"keep_checkpoints": 1}
        if not settings["valid_dataset_path"]:
            chosen["split"] = self.text.split
        return step_of("pretrain", settings, chosen)

    def _inspect(self, pretrain: Step) -> Facts:
        step = pretrain.plus(dataset_path=self.scratch.dataset, output_model_path=self.scratch.model, overwrite=True)
        with quiet():
            return step.run(lambda settings: facts_of(PretrainPlan(settings, self.devices.hardware.device)))

    def _rehearse(self, pretrain: Step, facts: Facts, tokens: float) -> Pace:
        """Also warns now of what could not be made at the end."""
        updates = min(_MOST_REHEARSED, round(_REHEARSAL_SHARE * tokens / facts.update_tokens))
        if self.budget.seconds is None or any(map(self.settings.is_given, _LENGTHS)):
            updates = 0  # The pace only informs.
        step = pretrain.plus(dataset_path=self.scratch.dataset)
        pace = rehearse(step, self.scratch.model, max(_LEAST_REHEARSED, updates), facts.accumulation_steps)
        with quiet():
            faults = self.scratch.finish()
        for made, path in ((self.scratch.report, self.outputs.report), (self.scratch.export, self.outputs.export)):
            if made in faults:
                logger.warning("%s will not be written: %s", path, faults[made])
        return pace

    def _fit_length(self, pretrain: Step, facts: Facts, pace: Pace) -> tuple[Step, float]:
        """Add the length and the intervals. Also return the seconds that all of `train` will have taken."""
        seconds_left = self._seconds_left() - pace.other_seconds - _FINISHING_SECONDS
        validation = _VALIDATION_COST * facts.valid_tokens / facts.update_tokens  # In updates, as all amounts here.
        if any(map(self.settings.is_given, _LENGTHS)):
            updates: float = facts.updates
        elif self.budget.tokens:
            updates = self.budget.tokens / facts.update_tokens
        else:
            updates = seconds_left / pace.update_seconds
        validations = min(_MOST_VALIDATIONS, max(1, math.floor(_VALIDATION_SHARE * updates / max(1, validation))))
        if self.settings["eval_steps"]:
            validations = math.ceil(updates * facts.accumulation_steps / self.settings["eval_steps"])
        validating = validation * (1 + validations)  # The untrained model is scored too.
        chosen = Flags()
        if not any(map(self.settings.is_given, _LENGTHS)):
            if self.budget.seconds:
                updates -= validating
                self._check_useful(updates, pace)
            most = rule.MOST_EPOCHS[self.kind] * facts.train_tokens / facts.update_tokens
            updates = max(1, round(min(updates, most)))
            chosen["total_steps"] = updates * facts.accumulation_steps
        training_seconds = (updates + validating) * pace.update_seconds
        saves = max(_LEAST_SAVES, training_seconds // _SECONDS_BETWEEN_SAVES)
        counts = {"report_steps": _REPORTS, "save_checkpoint_steps": saves}
        if facts.valid_tokens:
            counts["eval_steps"] = validations
        for name, count in counts.items():
            if not self.settings.is_given(name):
                chosen[name] = math.ceil(updates / count) * facts.accumulation_steps
        spent = time.monotonic() - self.started
        return pretrain.plus(**chosen), spent + pace.other_seconds + training_seconds + _FINISHING_SECONDS

    def _check_useful(self, updates: float, pace: Pace) -> None:
        if updates < rule.LEAST_UPDATES:
            missing = (rule.LEAST_UPDATES - updates) * pace.update_seconds
            least = 10 * math.ceil(_MARGIN * ((self.budget.seconds or 0) + missing) / 10)
            raise InputError(
                f"{self.settings.describe('budget')} leaves no time for {rule.LEAST_UPDATES} updates after "
                f"preparing this corpus on this machine; give at least {least}s"
            )

    def _advice(self, facts: Facts) -> str:
        if self.text.is_cut or facts.epochs < _FEW_EPOCHS:
            return "more time would help more than more text"
        if facts.epochs < rule.MOST_EPOCHS[self.kind] / 4:
            return "more time would help, and so would more text"
        if facts.epochs < 0.98 * rule.MOST_EPOCHS[self.kind]:
            return "more text would help more than more time"
        return "more text would help, but more time would not, so the run may end early"
