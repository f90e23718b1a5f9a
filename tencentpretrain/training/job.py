"""What a workflow hands to the loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import OptimConfig, RunConfig
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.order import Order
from tencentpretrain.engines.base import Engine
from tencentpretrain.training.run_files import RunFiles
from tencentpretrain.training.teacher import Teacher


@dataclass(frozen=True)
class Job:
    """Everything that a Trainer works with."""

    config: RunConfig
    optim: OptimConfig
    engine: Engine
    files: RunFiles
    order: Order
    total_steps: int
    loaders: Mapping[str, DataLoader]  # By split: train and, if there are any, the validation split and test.
    about: CheckpointAbout  # Rides in the checkpoints.
    settings: Mapping[str, Any]  # Ride in the state.
    identity: Mapping[str, Any]
    keep_checkpoints: int = 0
    batch_tokens: int | None = None
    teacher: Teacher | None = None
