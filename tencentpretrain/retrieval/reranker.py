"""A cross-encoder, which reads a query and a passage together."""

from collections.abc import Sequence

from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.table import TableRow
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.inference.predictor import Predictor
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.tasks.classifier import ClassifierTask
from tencentpretrain.tasks.regression import RegressionTask

_PAIRS_PER_BATCH = 16


class Reranker:
    """Scores with a head of one output, or of two, of which the second means relevant."""

    def __init__(self, path: str, precision: str) -> None:
        flags = {"load_model_path": path, "precision": precision, "batch_size": _PAIRS_PER_BATCH}
        source = ModelSource.trained(Settings(groups.PREDICT, flags), "load_model_path")
        outputs = len(source.tensors.get(ClassifierTask.class_layer, ()))
        if outputs not in (1, 2) or "text_b" not in (source.about.get("columns") or ["text_b"]):
            raise InputError(f"{path}: is no cross-encoder; --reranker_path needs one that scores a pair of texts")
        self._predictor = Predictor(RegressionTask if outputs == 1 else ClassifierTask, source)
        self.name, self.tally = path, Tally()

    def __call__(self, query: str, passages: Sequence[str]) -> list[float]:
        """Return the log-odds that each passage is relevant."""
        rows = (TableRow(self.name, {"text_a": query, "text_b": passage}) for passage in passages)
        results = self._predictor.results(self._predictor.task.items(rows, self.tally))
        return [(logits[1] - logits[0] if len(logits) == 2 else logits[0]).item() for _, (logits,) in results]
