"""Commands that lead from a corpus to a pre-trained model."""

from pathlib import Path

from tencentpretrain.commands.table import command
from tencentpretrain.config import groups, run, tasks, tools
from tencentpretrain.config.settings import Settings


@command(*groups.TRAIN)
def train(settings: Settings) -> Path | None:
    """Train the best model for a corpus and a budget."""
    from tencentpretrain.budgeted import train_within_budget

    return train_within_budget(settings)


@command(*groups.BUILD_VOCAB)
def build_vocab(settings: Settings) -> None:
    """Build a vocabulary from a corpus."""
    from tencentpretrain.tools.vocabularies import build_vocabulary

    build_vocabulary(settings)


@command(*groups.PREPROCESS)
def preprocess(settings: Settings) -> None:
    """Turn a corpus into a dataset."""
    from tencentpretrain.workflows import preflight

    preflight.check_corpus(settings)
    from tencentpretrain.workflows import preprocess

    preprocess.preprocess(settings)


@command(*groups.PRETRAIN)
def pretrain(settings: Settings) -> Path:
    """Pre-train a model on a dataset."""
    from tencentpretrain.workflows.pretrain import train_and_validate

    return train_and_validate(settings)


@command(run.DemoConfig)
def demo(settings: Settings) -> None:
    """Pre-train a tiny model on Python's own documentation."""
    from tencentpretrain.budgeted.demo import run_demo

    run_demo(settings)


@command(tasks.TrainImageTokenizerConfig, *groups.TUNING, is_minor=True)
def train_image_tokenizer(settings: Settings) -> Path:
    """Train a small image tokenizer for beit and dalle."""
    from tencentpretrain.workflows.finetune import finetune

    return finetune("image_tokenizer", settings)


@command(tools.LibriSpeechConfig, is_minor=True)
def prepare_librispeech_data(settings: Settings) -> None:
    """List LibriSpeech's recordings in a table."""
    from tencentpretrain.tools import librispeech

    librispeech.prepare_librispeech_data(settings)
