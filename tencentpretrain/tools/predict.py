"""The scripts in inference/: a row of predictions for each row of a file."""

import logging

from tencentpretrain.config.run import PredictConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.inference.prediction_file import write_predictions
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks import str2task

logger = logging.getLogger(__name__)


def predict(task_name: str, settings: Settings) -> None:
    """Run a fine-tuned model over --test_path, and write its predictions."""
    source = ModelSource.trained(settings, "load_model_path")
    config = settings.build(PredictConfig)
    predictor = Predictor(str2task[task_name], source)
    write_predictions(predictor.task, predictor.rows_of(config.test_path))
    logger.info("Wrote %s", config.prediction_path)
