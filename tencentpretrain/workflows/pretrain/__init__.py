"""Pre-training, for any objective."""

from pathlib import Path

import torch

from tencentpretrain.config.settings import Settings
from tencentpretrain.runtime import distributed
from tencentpretrain.training.run_files import metrics_path
from tencentpretrain.workflows.pretrain.dry_run import describe_plan
from tencentpretrain.workflows.pretrain.plan import PretrainPlan
from tencentpretrain.workflows.run_setup import launch


def train_and_validate(settings: Settings) -> Path:
    """Pre-train in as many processes as the settings ask for, and return the path of the metrics."""
    launch(worker, settings, only_checks=settings["dry_run"])
    return metrics_path(settings["output_model_path"])


def worker(device: torch.device, settings: Settings) -> None:
    """Run one process of the run."""
    plan = PretrainPlan(settings, device)
    with plan.run.files:
        if plan.config.dry_run:
            distributed.on_leader(lambda: print(describe_plan(plan)))
        else:
            plan.objective.trainer(plan.job()).train()
