"""The entry to pre-training, and the objectives' parts by name."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from tencentpretrain.objectives import CorpusLoader, DatasetBuilder, PretrainTrainer, str2objective
from tencentpretrain.workflows.pretrain import train_and_validate, worker

__all__ = ["str2dataloader", "str2dataset", "str2trainer", "train_and_validate", "worker"]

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
