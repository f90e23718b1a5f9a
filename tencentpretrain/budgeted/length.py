"""Fit the number of steps to the budget, and space the validations, reports and saves."""

import math
from typing import NamedTuple

from tencentpretrain.budgeted import rule
from tencentpretrain.budgeted.describe import Facts
from tencentpretrain.budgeted.request import Request
from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.errors import InputError
from tencentpretrain.training.pace import Pace

_VALIDATION_COST = 0.4  # Of a token, beside training on it.
_VALIDATION_SHARE, _MOST_VALIDATIONS = 0.03, 20
_REPORTS, _SECONDS_BETWEEN_SAVES, _LEAST_SAVES = 25, 900, 4
_FINISHING_SECONDS = 2  # The report, the export and the exit, once their libraries are loaded.
_MARGIN = 1.2  # On the budget that an error suggests.


class Length(NamedTuple):
    """The flags that count steps, and how long the rest of `train` will take."""

    flags: Flags
    seconds: float


def fit_length(request: Request, kind: str, facts: Facts, pace: Pace) -> Length:
    """Spend what is left of the budget, but no more epochs than help. All amounts here are in updates."""
    settings, other_seconds = request.settings, pace.other_seconds + _FINISHING_SECONDS
    if request.has_own_length:
        updates: float = facts.updates
    elif request.budget.tokens:
        updates = request.budget.tokens / facts.update_tokens
    else:
        updates = (request.seconds_left - other_seconds) / pace.update_seconds
    most = math.inf if request.has_own_length else rule.MOST_EPOCHS[kind] * facts.train_tokens / facts.update_tokens

    one_validation = _VALIDATION_COST * facts.valid_tokens / facts.update_tokens
    if settings["eval_steps"]:
        validations = math.ceil(min(updates, most) * facts.accumulation_steps / settings["eval_steps"])
    else:
        affordable = math.floor(_VALIDATION_SHARE * min(updates, most) / max(1, one_validation))
        validations = max(1, min(_MOST_VALIDATIONS, affordable))
    validating = one_validation * (1 + validations)  # The untrained model is scored too.
    if request.is_timed:
        updates -= validating
        _check_useful(request, updates, pace)
    updates = max(1, round(min(updates, most)))
    seconds = (updates + validating) * pace.update_seconds

    counts = {"report_steps": _REPORTS, "save_checkpoint_steps": max(_LEAST_SAVES, seconds // _SECONDS_BETWEEN_SAVES)}
    if facts.valid_tokens:
        counts["eval_steps"] = validations
    steps = {name: math.ceil(updates / count) * facts.accumulation_steps for name, count in counts.items()}
    if not request.has_own_length:
        steps["total_steps"] = updates * facts.accumulation_steps
    return Length(
        {name: value for name, value in steps.items() if not settings.is_given(name)}, seconds + other_seconds
    )


def _check_useful(request: Request, updates: float, pace: Pace) -> None:
    if updates < rule.LEAST_UPDATES:
        needed = (request.budget.seconds or 0) + (rule.LEAST_UPDATES - updates) * pace.update_seconds
        raise InputError(
            f"{request.settings.describe('budget')} leaves no time for {rule.LEAST_UPDATES} updates after "
            f"preparing this corpus on this machine; give at least {10 * math.ceil(_MARGIN * needed / 10)}s"
        )
