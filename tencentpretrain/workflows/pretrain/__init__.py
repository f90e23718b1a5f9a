"""Pre-training, for any objective."""

import torch

from tencentpretrain.config.settings import Settings
from tencentpretrain.runtime import distributed
from tencentpretrain.runtime.launch import launch
from tencentpretrain.training.run_files import RunFiles
from tencentpretrain.workflows.pretrain.dry_run import describe_plan
from tencentpretrain.workflows.pretrain.plan import PretrainPlan


def train_and_validate(settings: Settings) -> None:
    launch(worker, settings, only_checks=settings["dry_run"])


def worker(device: torch.device, settings: Settings) -> None:
    """One process of the run."""
    with RunFiles(settings) as files:
        plan = PretrainPlan(settings, files, device)
        if plan.config.dry_run:
            distributed.on_leader(lambda: print(describe_plan(plan)))
        else:
            plan.objective.trainer(plan.job()).train()
