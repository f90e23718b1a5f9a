"""The entry to pre-training, and the objectives' parts by name."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch

from tencentpretrain import distributed
from tencentpretrain.config import Settings
from tencentpretrain.objectives import CorpusLoader, DatasetBuilder, PretrainTrainer, str2objective
from tencentpretrain.pretraining.dry_run import describe_plan
from tencentpretrain.pretraining.plan import Plan
from tencentpretrain.training.launch import launch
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
    launch(worker, settings, only_checks=settings["dry_run"])


def worker(device: torch.device, settings: Settings) -> None:
    """One process of the run."""
    with RunFiles(settings) as files:
        plan = Plan(settings, files, device)
        if plan.config.dry_run:
            distributed.on_leader(lambda: print(describe_plan(plan)))
        else:
            plan.objective.trainer(plan.job()).train()
