"""Time a few steps on this machine."""

import time
from pathlib import Path

import numpy as np
import torch

from tencentpretrain.budgeted.steps import Step
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Answers, Example, Text, collate
from tencentpretrain.model_builder import build_model
from tencentpretrain.runtime.hardware import Hardware
from tencentpretrain.training.pace import Pace, pace_of
from tencentpretrain.workflows.pretrain import train_and_validate

_GUESSED_PASSES = 3
_PASSES_SHARE = 0.8  # Of an update; the optimizer and the loader take the rest.
_MASKED_SHARE = 0.3


def guess_tokens_per_second(config: ModelConfig, hardware: Hardware, row_length: int, rows: int) -> float:
    """Time a model on made-up rows, on one device. That is close enough to choose a size before there is a dataset."""
    hardware.set_up()
    with hardware.device:
        model = build_model(config)
    ids = np.random.default_rng(0).integers(config.require("vocab_size"), size=row_length)
    (term,) = config.target
    labelled = ids if term == "lm" else ids[: max(1, round(row_length * _MASKED_SHARE))]
    batch = collate([Example({"src": Text(ids)}, {term: Answers.from_position(0, labelled)})] * rows)
    batch, seconds = batch.to(hardware.device), []
    for _ in range(_GUESSED_PASSES):
        started = time.perf_counter()
        with hardware.autocast(training=True):
            loss = model(batch)[term].total
        loss.backward()
        if hardware.device.type == "cuda":
            torch.cuda.synchronize(hardware.device)
        seconds.append(time.perf_counter() - started)
    return _PASSES_SHARE * batch.tokens / min(seconds)


def rehearse(pretrain: Step, output: Path, updates: int, accumulation_steps: int) -> Pace:
    """Run the first updates of the real command, on its engine and its data, to a path that is thrown away."""
    length = {"total_steps": updates * accumulation_steps, "epochs_num": None, "total_tokens": None}
    unwatched = dict.fromkeys(("split", "valid_dataset_path", "eval_steps", "tensorboard_dir", "stop_at_step"))
    silent = {"log_level": "ERROR", "log_path": None, "report_steps": accumulation_steps}
    step = pretrain.plus(**length, **unwatched, **silent, output_model_path=output, save_checkpoint_steps=10**9)
    return pace_of(lambda: step.run(train_and_validate))
