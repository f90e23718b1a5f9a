"""Carry out a plan: a new one, or the one that an earlier command saved."""

import logging
import shutil
from pathlib import Path

from tencentpretrain.budgeted.outputs import Outputs
from tencentpretrain.budgeted.plan import DECIDING, Plan
from tencentpretrain.budgeted.planner import Planner
from tencentpretrain.budgeted.request import Request
from tencentpretrain.budgeted.steps import Step, step_of
from tencentpretrain.checkpoint.state import read_state
from tencentpretrain.config import groups
from tencentpretrain.config.options import merged_options, options_of
from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import scratch_folder
from tencentpretrain.training.run_files import RunFiles, metrics_path
from tencentpretrain.workflows.pretrain import train_and_validate

logger = logging.getLogger(__name__)


def start(request: Request) -> Path | None:
    """Plan a run and make it. Return the path of its metrics, unless it is a dry run."""
    settings = request.settings
    output, overwrites = settings["output_model_path"], settings["overwrite"]
    outputs = Outputs(output)
    if settings["resume"] and outputs.has_state:
        raise InputError(f"{outputs.state}: is no run of train, as {outputs.plan} is missing; pretrain resumes it")
    with ledger.step():
        RunFiles(output, resume=False, resume_from=None, overwrite=overwrites)  # It refuses to end an unfinished run.
        outputs.check()
    logger.info("Preparing the text, and timing a few steps")
    with scratch_folder(outputs.model, "train") as folder:
        scratch = Outputs(folder / "rehearsal")
        plan = Planner(request, outputs, scratch).plan()
        print("\n".join(plan.lines), flush=True)
        if settings["dry_run"]:
            return None
        outputs.clear(deletes=overwrites)
        outputs.plan.parent.mkdir(parents=True, exist_ok=True)
        for made, kept in ((scratch.tokenizer, outputs.tokenizer), (scratch.dataset, outputs.dataset)):
            if made.exists():
                shutil.move(made, kept)
    plan.write(outputs.plan)
    return _train(Step("pretrain", plan.flags).plus(overwrite=overwrites), outputs)


def resume(settings: Settings) -> Path | None:
    """Go on with the saved plan. Flags of `pretrain` change it as far as they may change a resumed run."""
    outputs = Outputs(settings["output_model_path"])
    with ledger.own_files():
        plan = Plan.read(outputs.plan)
    plan.check_resumable(settings, outputs.plan)
    of_data = merged_options(groups.PREPROCESS).keys() - merged_options(groups.PRETRAIN).keys() - {*DECIDING}
    for name in sorted(filter(settings.is_typed, of_data)):
        logger.info("--%s is needless: the plan's dataset is made already", name)
    print("\n".join(plan.lines), flush=True)
    if settings["dry_run"]:
        return None
    # A state holds the flags, as they were last given, but not the devices.
    kept = options_of(ParallelConfig).keys() if outputs.has_state else plan.flags.keys() - {"stop_at_step"}
    flags = {name: value for name, value in plan.flags.items() if name in kept}
    return _train(step_of("pretrain", settings, flags).plus(resume=True, overwrite=settings["overwrite"]), outputs)


def _train(pretrain: Step, outputs: Outputs) -> Path:
    pretrain.plus(dataset_path=outputs.dataset, output_model_path=outputs.model).run(train_and_validate)
    with ledger.own_files():
        is_finished = read_state(outputs.state).progress.finished
    if is_finished:
        for path, fault in outputs.finish().items():
            logger.warning("%s is not written: %s", path, fault)
        logger.info("The model is %s", outputs.model)
    return metrics_path(str(outputs.model))
