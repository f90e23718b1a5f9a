"""Check that a model can learn an objective. A mismatch often trains without complaint, and learns nothing."""

import logging

from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.model import Model
from tencentpretrain.objectives.base import PretrainTrainer
from tencentpretrain.targets import str2target

logger = logging.getLogger(__name__)


def choose_targets(settings: Settings, trainer: type[PretrainTrainer], dataset: str) -> tuple[str, ...]:
    """Return the user's targets, if they cover the dataset's labels. `dataset` describes it for a message."""
    is_from_a_default_config = not settings.is_typed("target") and not settings.is_typed("config_path")
    if not settings.is_given("target") or is_from_a_default_config:
        return trainer.targets
    supplied = {term for name in trainer.targets for term in str2target[name].terms}
    usable = tuple(name for name in settings["target"] if supplied >= set(str2target[name].terms))
    spare = [name for name in settings["target"] if name not in usable]
    covers_labels = sorted(term for name in usable for term in str2target[name].terms) == sorted(supplied)
    if not covers_labels or (spare and settings.is_typed("target")):
        theirs = f" and {settings.describe('data_processor')}" if settings.is_given("data_processor") else ""
        needed = " ".join(trainer.targets)
        raise InputError(f"{dataset} needs --target {needed}, but this run has {settings.describe('target')}{theirs}")
    if spare:
        logger.warning("%s has no labels for the config's target %s, which is left out", dataset, " or ".join(spare))
    return usable


def check_fit(model: Model, trainer: type[PretrainTrainer], processor: str) -> None:
    """Refuse a model whose towers, decoder or sight do not suit the objective."""
    config = model.config
    if trainer.needs_dual != (config.encoder == "dual"):
        need = "needs the dual encoder" if trainer.needs_dual else "has one input, but the dual encoder takes two"
        raise InputError(f"data_processor {processor} {need}")
    if trainer.needs_decoder != (config.decoder is not None):
        need = "needs a model with a decoder" if trainer.needs_decoder else "has no input for this model's decoder"
        raise InputError(f"data_processor {processor} {need}")
    sight = None if trainer.needs_dual else model.encoder.sight
    if trainer.sights and sight is not None and sight not in trainer.sights:
        remedy = "--encoder bilstm, bigru or birnn" if "two_way" in trainer.sights else f"--mask {trainer.sights[0]}"
        raise InputError(
            f"data_processor {processor} needs {remedy}: this {config.encoder} encoder is {sight}, "
            "and tokens would see their own labels or learn the wrong task"
        )
