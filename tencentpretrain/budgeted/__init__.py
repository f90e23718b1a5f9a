"""From a corpus and a budget to a trained model, by way of the ordinary commands."""

import time
from pathlib import Path

from tencentpretrain.budgeted.request import Request
from tencentpretrain.budgeted.rule import LEAST_TOKENS
from tencentpretrain.budgeted.text import survey
from tencentpretrain.config.budget import LEAST_SECONDS, Budget, BudgetConfig, parse_budget
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.workflows.preflight import check_apart


def train_within_budget(settings: Settings) -> Path | None:
    """Plan a run or find the saved plan, carry it out, and return the path of the metrics."""
    started, output, request = time.monotonic(), settings["output_model_path"], None
    if not (settings["resume"] and Path(f"{output}.plan", "plan.json").exists()):
        budget = parse_budget(settings.build(BudgetConfig).budget)
        _check_least(settings, budget)
        check_apart(settings["corpus_path"], output)
        request = Request(settings, budget, survey(settings, budget), started)
    from tencentpretrain.budgeted import run  # It imports torch, which the refusals above must not wait for.

    return run.resume(settings) if request is None else run.start(request)


def _check_least(settings: Settings, budget: Budget) -> None:
    if budget.seconds is not None and budget.seconds < LEAST_SECONDS:
        raise InputError(f"{settings.describe('budget')} would be spent on starting up; give at least {LEAST_SECONDS}s")
    if budget.tokens is not None and budget.tokens < LEAST_TOKENS:
        raise InputError(
            f"{settings.describe('budget')} is too few tokens to learn from; give at least {LEAST_TOKENS // 1000}K"
        )
