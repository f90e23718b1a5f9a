"""Run a fine-tuned model over a table. Rows stream through, so memory does not grow with the file."""

import logging
import re
from collections.abc import Iterator
from itertools import tee
from operator import itemgetter

import torch
from torch import Tensor, nn
from tqdm import tqdm

from tencentpretrain.batch import Batch
from tencentpretrain.config import ModelConfig, Settings
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.run import PredictConfig
from tencentpretrain.data.example import Example, collate, in_groups
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.tally import Tally
from tencentpretrain.engines.hardware import Hardware, default_device
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.files.atomic import check_output, write_atomically
from tencentpretrain.model import Model
from tencentpretrain.process import is_spare_rank
from tencentpretrain.tasks import Task, str2task
from tencentpretrain.tokenizers import choose_tokenizer
from tencentpretrain.training.start import Start

logger = logging.getLogger(__name__)

_OF_PRETRAINING = ("target", "tie_weights", "decoder", "tgt_embedding", "decoder_layers_num", "share_embedding")
_OF_LANGUAGE_MODELS = ("has_lmtarget_bias", "prefix_lm_loss", "label_smoothing", "ignore_index")


def predict(task_name: str, settings: Settings) -> None:
    if is_spare_rank():
        return
    start = Start.trained(settings, "load_model_path")
    config, reading = settings.build(PredictConfig), settings.build(ReadingConfig)
    check_output(config.prediction_path, settings.inputs_besides("prediction_path"))
    task, model = load_task(str2task[task_name], start)
    hardware, tally = Hardware(default_device(), config.precision), Tally(reading.skip_bad_rows)
    rows = task.rows(config.test_path, reading, tally, labelled=False, columns=start.about.get("columns"))
    examples = tqdm(task.examples(rows, tally), unit="row", disable=None, leave=False)
    numbered, to_predict = tee((tally.read, example) for example in examples)
    outputs = _logits_of(model, hardware, map(itemgetter(1), to_predict), config)
    # A skipped row gets empty cells, so that row n of the predictions still belongs to row n of the table.
    empty, written = _table_line([""] * len(task.header(config))), 0
    with write_atomically(config.prediction_path) as file:
        file.write(_table_line(task.header(config)))
        for (number, _), output in zip(numbered, outputs, strict=True):
            file.write(empty * (number - 1 - written) + _table_line(task.decode(output, config)))
            written = number
        file.write(empty * (tally.read - written))
    tally.log(config.test_path)
    logger.info("Wrote %s", config.prediction_path)


def load_task(task_class: type[Task], start: Start) -> tuple[Task, Model]:
    """A fine-tuned model, with the tokenizer and labels that it was trained on."""
    settings, path, head = start.settings, start.stored[0], start.tensors.get("output_layer_2.weight")
    if head is None:
        raise InputError(f"{path}: has no {task_class.target} head (output_layer_2); fine-tune it first")
    if kind := start.about.get("problem_type") or (len(head) == 1 and "regression"):
        raise InputError(f"{path}: is a model for {kind}, but this command picks one class of several")
    labels = LabelSet(start.about["labels"]) if "labels" in start.about else LabelSet.numbered(len(head))
    if settings.is_given("labels_num") and settings["labels_num"] != len(labels):
        raise InputError(f"{path}: has {len(labels)} labels, but got {settings.describe('labels_num')}")
    task = task_class(choose_tokenizer(settings, [start.stored]), settings["seq_length"], labels)
    model = start.trained_model(task_model_config(start, task))
    settings.mark_needless(["dropout"], "prediction has no dropout")
    settings.log_needless()
    return task, model


def task_model_config(start: Start, task: Task) -> ModelConfig:
    """The embedding and encoder of the config, under the task's head."""
    settings = start.settings
    if settings["use_lora"]:
        raise InputError("use_lora works in pretrain.py only")
    if settings["encoder"] == "dual":
        raise InputError("this task has one input, but the dual encoder takes two")
    settings.mark_needless((*_OF_PRETRAINING, *_OF_LANGUAGE_MODELS), "the task brings its own head")
    config = start.model_config(task.tokenizer, target=(task.target,), decoder=None, labels_num=len(task.labels))
    config.check_length(task.seq_length)
    return config


def compute_logits(model: nn.Module, batch: Batch) -> Tensor:
    """On the host."""
    (logits,) = model(batch, predict=True).values()
    if not logits.isfinite().all():
        raise Diverged("the model's outputs are not finite")
    return logits.float().cpu()


def _logits_of(
    model: Model, hardware: Hardware, examples: Iterator[Example], config: PredictConfig
) -> Iterator[Tensor]:
    """One tensor per example. There is no padding to save by sorting, so the order stays."""
    model.to(hardware.device).eval()
    for group in in_groups(examples, config.batch_size):
        with torch.no_grad(), hardware.autocast(training=False):
            logits = compute_logits(model, collate(group, config.seq_length).to(hardware.device))
        yield from logits


def _table_line(cells: list[str]) -> bytes:
    # A label from a quoted cell or from JSON may hold what would break the table.
    return ("\t".join(re.sub(r"[\t\r\n]", " ", cell) for cell in cells) + "\n").encode()
