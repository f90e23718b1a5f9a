"""Work out the plan: choose a size, make the tokenizer and the dataset, and fit the run's length to the budget."""

import logging

from tencentpretrain.budgeted import rule
from tencentpretrain.budgeted.describe import Facts, describe, facts_of
from tencentpretrain.budgeted.devices import find_devices
from tencentpretrain.budgeted.length import fit_length
from tencentpretrain.budgeted.outputs import Outputs
from tencentpretrain.budgeted.plan import DECIDING, Plan
from tencentpretrain.budgeted.request import Request
from tencentpretrain.budgeted.sizing import Sizing
from tencentpretrain.budgeted.start import find_start
from tencentpretrain.budgeted.steps import Flags, Step, step_of
from tencentpretrain.budgeted.timing import rehearse
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.data.store import Dataset
from tencentpretrain.files import ledger
from tencentpretrain.runtime.logs import quiet
from tencentpretrain.tools.vocabularies import build_vocabulary
from tencentpretrain.training.pace import Pace
from tencentpretrain.workflows.preprocess import preprocess
from tencentpretrain.workflows.pretrain.plan import PretrainPlan

logger = logging.getLogger(__name__)

_BPE_BYTES_PER_WORD = 1000  # More text hardly changes the merges.
_REHEARSAL_SHARE, _LEAST_REHEARSED, _MOST_REHEARSED = 0.03, 4, 200
_FEW_EPOCHS = 1.5


class Planner:
    """Plans a run to `outputs`. All that it writes goes to `scratch`, so a refusal leaves an earlier result alone."""

    def __init__(self, request: Request, outputs: Outputs, scratch: Outputs) -> None:
        self.request, self.settings, self.text = request, request.settings, request.text
        self.outputs, self.scratch = outputs, scratch
        self.devices, self.start = find_devices(self.settings), find_start(self.settings)
        self.kind, self.sizing = self.start.kind, Sizing(request, self.start, self.devices)

    def plan(self) -> Plan:
        """Prepare the data, rehearse the run, and return its plan."""
        size, tokens = self.sizing.choose()
        preparation = self._prepare_data(size)
        pretrain = self._pretrain_step(size, tokens, batch_for=tokens)
        facts = self._inspect(pretrain)
        if self.request.has_own_length:
            length_in_tokens = facts.updates * facts.update_tokens
            batch_for = (
                tokens if self.settings.is_given("total_steps") else length_in_tokens
            )  # There it sets the length.
            pretrain = self._pretrain_step(size, length_in_tokens, batch_for)
            facts = self._inspect(pretrain)
        length = fit_length(self.request, self.kind, facts, self._rehearse(pretrain, facts, tokens))
        pretrain, seconds = pretrain.plus(**length.flags), self.request.seconds_spent + length.seconds
        facts = self._inspect(pretrain)
        steps = [*preparation, pretrain.plus(dataset_path=self.outputs.dataset, output_model_path=self.outputs.model)]
        by_file = self.text.flags.get("file_as_document") or self.settings["file_as_document"]
        lines = describe(facts, by_file, self.kind, self.devices, seconds, self._advice(facts), self.outputs, steps)
        return Plan({name: self.settings[name] for name in DECIDING} | {"kind": self.kind}, pretrain.flags, lines)

    def _prepare_data(self, size: rule.Size) -> list[Step]:
        """Make the tokenizer and the dataset, and return the steps that would make them in their final place."""
        settings, steps, tokenizer = self.settings, [], self.start.tokenizer
        if not tokenizer:
            entries = self.sizing.vocabulary(size)
            chosen = {"delimiter": "bpe", "vocab_size": entries, "workers_num": self.text.processes, **self.text.flags}
            if self.text.all_bytes > _BPE_BYTES_PER_WORD * entries:
                chosen["max_text_bytes"] = _BPE_BYTES_PER_WORD * entries
            step = step_of("build_vocab", settings, chosen)
            with quiet():  # What it has to say of the corpus, the next step says too.
                step.plus(output_path=self.scratch.tokenizer).run(build_vocabulary, settings.in_memory)
            steps.append(step.plus(output_path=self.outputs.tokenizer))
        rows = {"data_processor": rule.PROCESSORS[self.kind], "seq_length": self.sizing.row_length(size)}
        chosen = rows | {"full_sentences": True, "processes_num": self.text.processes, **self.text.flags}
        step = step_of("preprocess", settings, chosen)

        def writing_to(outputs: Outputs) -> Step:
            return step.plus(**(tokenizer or {"vocab_path": outputs.tokenizer}), dataset_path=outputs.dataset)

        writing_to(self.scratch).run(preprocess, settings.in_memory)
        return [*steps, writing_to(self.outputs)]

    def _pretrain_step(self, size: rule.Size, tokens: float, batch_for: float) -> Step:
        """Choose all but the length of a run of about so many tokens, with the batch of one of `batch_for`."""
        settings, chosen = self.settings, Flags()
        with ledger.own_files():
            corpus_tokens = len(Dataset(self.scratch.dataset).tokens)
        epochs = min(tokens / corpus_tokens, rule.MOST_EPOCHS[self.kind])
        tokens, batch_for = epochs * corpus_tokens, min(batch_for, rule.MOST_EPOCHS[self.kind] * corpus_tokens)
        is_pretrained = settings["pretrained_model_path"] is not None
        if self.start.model is None:
            chosen |= {
                "config_path": f"fast/train_{self.kind}",
                **size.flags,
                "max_seq_length": self.sizing.row_length(size),
            }
        else:
            chosen |= {"target": (rule.PROCESSORS[self.kind],)}
        width = size.width
        if settings.is_given("hidden_size") and self.start.model is None:
            chosen["emb_size"] = width = settings["hidden_size"]
        is_ours = self.start.model is None and not settings.build(ParallelConfig).uses_deepspeed
        optimizer = settings["optimizer"] if settings.is_given("optimizer") else None
        if optimizer == "muon" or (optimizer is None and is_ours):
            chosen |= rule.muon_recipe(self.kind, width, tokens, epochs)
        else:
            chosen |= rule.adamw_recipe(width, is_pretrained)
        chosen |= self.sizing.batch_flags(size, batch_for) | self.devices.flags | {"keep_checkpoints": 1}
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
        if not self.request.is_timed:
            updates = 0  # The pace only informs.
        step = pretrain.plus(dataset_path=self.scratch.dataset)
        pace = rehearse(step, self.scratch.model, max(_LEAST_REHEARSED, updates), facts.accumulation_steps)
        with quiet():
            faults = self.scratch.finish()
        for made, path in ((self.scratch.report, self.outputs.report), (self.scratch.export, self.outputs.export)):
            if made in faults:
                logger.warning("%s will not be written: %s", path, faults[made])
        return pace

    def _advice(self, facts: Facts) -> str:
        if facts.epochs < _FEW_EPOCHS:
            return "more time would help more than more text"
        if self.text.is_cut:
            return "reading more of the text would help: raise --max_text_bytes"
        if facts.epochs < rule.MOST_EPOCHS[self.kind] / 4:
            return "more time would help, and so would more text"
        if facts.epochs < 0.98 * rule.MOST_EPOCHS[self.kind]:
            return "more text would help more than more time"
        return "more text would help, but more time would not, so the run may end early"
