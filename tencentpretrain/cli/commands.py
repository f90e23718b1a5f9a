"""The commands. Each imports its work when it runs, which keeps `--help` instant."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tencentpretrain.config import Settings, settings
from tencentpretrain.config.inactive import InactiveClassifierConfig, InactiveEngineConfig
from tencentpretrain.config.options import Config
from tencentpretrain.config.run import DemoConfig


class Command(NamedTuple):
    summary: str
    kinds: tuple[type[Config], ...]
    run: Callable[[Settings], None]
    implied: Mapping[str, Any] = {}
    """Flags that its name stands for."""


def _build_vocab(given: Settings) -> None:
    from tencentpretrain.data.vocabulary_builder import build_vocabulary

    build_vocabulary(given)


def _preprocess(given: Settings) -> None:
    from tencentpretrain.pretraining.preprocess import preprocess

    preprocess(given)


def _pretrain(given: Settings) -> None:
    from tencentpretrain.trainer import train_and_validate

    train_and_validate(given)


def _finetune(task: str, given: Settings) -> None:
    from tencentpretrain.tasks import str2task
    from tencentpretrain.tasks.finetune import finetune

    finetune(str2task[task], given)


def _infer(task: str, given: Settings) -> None:
    from tencentpretrain.tasks import str2task
    from tencentpretrain.tasks.predict import predict

    predict(str2task[task], given)


def _demo(given: Settings) -> None:
    from tencentpretrain.demo import run_demo

    run_demo(given.build(DemoConfig))


COMMANDS = {
    "build_vocab": Command("Build a vocabulary from a corpus.", settings.BUILD_VOCAB, _build_vocab),
    "preprocess": Command("Turn a corpus into a dataset.", settings.PREPROCESS, _preprocess),
    "pretrain": Command("Pre-train a model on a dataset.", settings.PRETRAIN, _pretrain),
    "finetune classifier": Command(
        "Fine-tune a classifier of texts or pairs.",
        (*settings.FINETUNE, InactiveClassifierConfig),
        functools.partial(_finetune, "classifier"),
    ),
    "infer classifier": Command(
        "Predict with a fine-tuned classifier.", settings.PREDICT, functools.partial(_infer, "classifier")
    ),
    "demo": Command("Pre-train a tiny model on Python's own documentation.", (DemoConfig,), _demo),
}

# The original has twins of some scripts for DeepSpeed.
COMMANDS["finetune classifier_deepspeed"] = COMMANDS["finetune classifier"]._replace(
    summary="The same as finetune classifier --deepspeed.", implied={"deepspeed": True}
)
for _name in ("infer classifier",):
    COMMANDS[f"{_name}_deepspeed"] = COMMANDS[_name]._replace(
        summary=f"The same as {_name}.", kinds=(*COMMANDS[_name].kinds, InactiveEngineConfig)
    )
