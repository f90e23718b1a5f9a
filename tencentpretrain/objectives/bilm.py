"""Two language models in one, as in ELMo: one predicts the next token, the other the previous."""

from collections.abc import Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.example import Answers, Example, Text, join
from tencentpretrain.data.legacy import Record
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, PretrainTrainer


class BilmDataset(DatasetBuilder):
    """Cuts each line into pieces of seq_length, without special tokens."""

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        size = self.config.seq_length
        for line in lines:
            ids = line.ids["text"]
            yield from ([ids[start : start + size]] for start in range(0, len(ids), size))


class BilmDataLoader(CorpusLoader):
    """Labels each token with both of its neighbours."""

    record_shapes = ("XLLL",)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        (ids,) = items
        forward, backward = join(ids[1:], self.sep), join(self.cls, ids[:-1])
        labels = {"forward": Answers.from_position(0, forward), "backward": Answers.from_position(0, backward)}
        return Example({"src": Text(ids)}, labels)

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        return self.from_items([self.record_ids(record[0])], rng)


class BilmTrainer(PretrainTrainer):
    """Trains both directions, in an encoder that keeps them apart."""

    targets = ("bilm",)
    sights = ("two_way",)
    log_fields = (
        ("loss_forward", "loss_forward"),
        ("loss_backward", "loss_backward"),
        ("acc_forward", "acc_forward:"),
        ("acc_backward", "acc_backward:"),
    )
    perplexity_of = ("loss_forward", "loss_backward")
