"""The entry to pre-training, and the objectives' parts by name."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch

from tencentpretrain.config import Settings
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.engines.hardware import Hardware, requested_device
from tencentpretrain.errors import InputError
from tencentpretrain.objectives import CorpusLoader, DatasetBuilder, PretrainTrainer, str2objective
from tencentpretrain.pretraining.dry_run import describe_plan
from tencentpretrain.pretraining.plan import Plan
from tencentpretrain.training.run_files import RunFiles

Part = TypeVar("Part")


class _Column(Mapping[str, Part]):
    """One part of every objective. A live view, so it includes those that plugins add."""

    def __init__(self, part: str) -> None:
        self._part = part

    def __getitem__(self, name: str) -> Part:
        return getattr(dict(str2objective)[name], self._part)

    def __iter__(self) -> Iterator[str]:
        return iter(str2objective)

    def __len__(self) -> int:
        return len(str2objective)


str2dataset: Mapping[str, type[DatasetBuilder]] = _Column("dataset")
str2dataloader: Mapping[str, type[CorpusLoader]] = _Column("dataloader")
str2trainer: Mapping[str, type[PretrainTrainer]] = _Column("trainer")


def train_and_validate(settings: Settings) -> None:
    gpus = settings.build(ParallelConfig).gpu_ranks
    if len(gpus) > 1:
        raise InputError(f"{settings.describe('gpu_ranks')} names several GPUs, but this release trains on one")
    worker(requested_device(gpus[0] if gpus else None), settings)


def worker(device: torch.device, settings: Settings) -> None:
    """One process of the run."""
    with RunFiles(settings) as files:
        plan = Plan(settings, files, Hardware(device, settings["precision"]))
        if plan.config.dry_run:
            print(describe_plan(plan))
        else:
            plan.objective.trainer(plan.job()).train()
