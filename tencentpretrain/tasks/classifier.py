"""Classification of a text or a pair of texts."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.config.run import PredictConfig
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.tasks.base import Task
from tencentpretrain.training.meter import Metrics

logger = logging.getLogger(__name__)

_LARGEST_PRINTED_MATRIX = 30


class ClassifierTask(Task):
    target = "classifier"
    metric = "acc"
    columns = ("text_a",)
    optional_columns = ("text_b",)

    def encode(self, cells: dict[str, str], tally: Tally) -> Example:
        labels = {}
        if "label" in cells:
            if (label := self.labels.find(cells["label"])) is None:
                raise InputError(f"the label {cells['label']!r} is not among the training labels ({self.labels})")
            labels["cls"] = Answers.of_sequence(label)
        texts = [self.tokenizer.encode(cells[column]) for column in ("text_a", "text_b") if column in cells]
        for text in texts:
            tally.count_tokens(text, self.tokenizer.find_special("unk"))
        framed = self.tokenizer.frame(texts, self.seq_length)
        tally.truncated += framed.was_cut
        return Example({"src": Text(join(framed.ids), framed.first_segment)}, labels)

    def score(self, examples: Sequence[Example], outputs: Tensor) -> Metrics:
        gold = torch.tensor([example.labels["cls"].values[0] for example in examples])
        predicted, classes = outputs.argmax(1), len(self.labels)
        if classes <= _LARGEST_PRINTED_MATRIX:
            confusion = torch.bincount(predicted * classes + gold, minlength=classes**2).view(classes, classes)
            logger.info("Confusion matrix (rows are predicted):\n%s", confusion.numpy())
        hits = torch.bincount(gold[predicted == gold], minlength=classes)
        claimed, present = torch.bincount(predicted, minlength=classes), torch.bincount(gold, minlength=classes)
        f1 = 2 * hits / (claimed + present).clamp(min=1)
        logger.info("Report precision, recall, and f1:")
        for row in zip(self.labels.names, hits / claimed.clamp(min=1), hits / present.clamp(min=1), f1, strict=True):
            logger.info("Label %s: %.3f, %.3f, %.3f", *row)
        correct = int(hits.sum())
        logger.info("Acc. (Correct/Total): %.4f (%d/%d) ", correct / len(gold), correct, len(gold))
        macro_f1 = f1[claimed + present > 0].mean().item()
        return {"loss": F.cross_entropy(outputs, gold).item(), "acc": correct / len(gold), "f1": macro_f1}

    def header(self, config: PredictConfig) -> list[str]:
        return ["label"] + ["logits"] * config.output_logits + ["prob"] * config.output_prob

    def decode(self, output: Tensor, config: PredictConfig) -> list[str]:
        vectors = [output] * config.output_logits + [output.softmax(0)] * config.output_prob
        return [self.labels.names[output.argmax()], *(" ".join(map(str, vector.tolist())) for vector in vectors)]
