"""The scripts in inference/: a row of predictions for each row of a file."""

import logging

from tencentpretrain.config.settings import Settings
from tencentpretrain.data.tally import Tally
from tencentpretrain.files.atomic import check_output, write_atomically
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.runtime.place import is_spare_rank
from tencentpretrain.tasks import str2task

logger = logging.getLogger(__name__)


def predict(task_name: str, settings: Settings) -> None:
    if is_spare_rank():
        return
    path, source = settings["prediction_path"], ModelSource.trained(settings, "load_model_path")
    check_output(path, settings.inputs_besides("prediction_path"))
    predictor = Predictor(str2task[task_name], source)
    with write_atomically(path) as file:
        predictor.task.write(file, predictor.rows_of(settings["test_path"], Tally(settings["skip_bad_rows"])))
    logger.info("Wrote %s", path)
