"""Which config a run reads if it names none, and no stored model describes itself."""

import logging
from pathlib import Path

from tencentpretrain.config.run import DEFAULT_CONFIG
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.data.store import DATASET, Dataset
from tencentpretrain.files.text import check_file
from tencentpretrain.objectives import str2objective

logger = logging.getLogger(__name__)


def choose_default_config(settings: Settings) -> None:
    """Take the objective's config. Flags that spell out a model's parts build on BERT's, as in the original."""
    if settings.is_typed("target") or settings.is_typed("embedding"):
        return
    stated = (processor for name in settings["dataset_path"] if (processor := _stated_processor(Path(name))))
    processor = settings["data_processor"]
    if not settings.is_typed("data_processor"):
        processor = next(stated, processor)
    if (config := str2objective[processor].default_config) != DEFAULT_CONFIG:
        settings.add(Source.DERIVED, {"config_path": config}, processor)
        logger.info("There is no --config_path, so data_processor %s takes %s", processor, config)


def _stated_processor(path: Path) -> str | None:
    """Read only a header, since the datasets can be opened only after the config. What is wrong shows then."""
    if path.is_dir():
        return "vit"
    if not path.is_file():
        return None
    with check_file(path).open("rb") as file:
        is_ours = file.read(len(DATASET.magic)) == DATASET.magic
    return Dataset(path).about["settings"]["data_processor"] if is_ours else None
