"""Masked language modelling on sentence pairs: BERT's next-sentence task, and ALBERT's sentence order.

The dataset holds each document's sentences once, in chunks of about a row. The loader cuts a chunk into the two
segments, anew in every epoch.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.data.corpus import DOCUMENTS
from tencentpretrain.data.example import Answers, Example, Item, Text, join
from tencentpretrain.data.legacy import Record
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.data.megatron import Arrangement, MegatronFiles, arrange_examples
from tencentpretrain.data.store import Dataset
from tencentpretrain.objectives.base import CorpusLoader, DatasetBuilder, Items, Line, PretrainTrainer, Recipe

_FRAME = 3  # CLS, SEP and SEP.


class AlbertDataset(DatasetBuilder):
    """Stores each document's sentences in chunks of about a row."""

    format = DOCUMENTS
    special_tokens = ("cls", "sep", "mask")
    settings = ("short_seq_prob", *MASKING_SETTINGS)
    least_seq_length = _FRAME + 2

    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        for chunk in _chunks((line.ids["text"] for line in lines), len, self.config.seq_length - _FRAME):
            self.tally.truncated += sum(len(sentence) > self.config.seq_length - _FRAME for sentence in chunk)
            yield chunk

    @classmethod
    def arrange(cls, files: MegatronFiles, recipe: Recipe) -> Arrangement:
        length_of, room = files.text.sizes.item, recipe.config.seq_length - _FRAME
        documents = (files.sentences(document).tolist() for document in files.documents.tolist())
        return arrange_examples(_chunks(sentences, length_of, room) for sentences in documents)


class BertDataset(AlbertDataset):
    """Stores the same chunks as ALBERT, but needs a second document."""

    least_documents = 2  # A wrong second segment comes from another document.


class BertDataLoader(CorpusLoader):
    """Serves masked pairs, in about half of which the second segment is from another document."""

    record_shapes = ("XYnL", "XnL")

    def from_store(self, dataset: Dataset, index: int, rng: np.random.Generator) -> Example:
        room = goal = self.seq_length - _FRAME
        sentences = dataset.example(self.indices[index])
        if rng.random() < self.config.short_seq_prob:
            goal = int(rng.integers(2, room + 1))
            # Any stretch of that length may be drawn, not only the chunk's first.
            remaining = np.cumsum([len(sentence) for sentence in reversed(sentences)])
            start = rng.integers(max(1, (remaining >= goal).sum()))
            sentences = next(_chunks(sentences[start:], len, goal))
        cut = rng.integers(1, max(2, len(sentences)))
        first, second = join(*sentences[:cut]), join([], *sentences[cut:])
        first, second, label = self.pair(dataset, self.indices[index], first, second, goal, rng)
        first, second = _trim(first, second, room, rng)
        masked = self.mask(join(self.cls, first, self.sep, second, self.sep), rng)
        return _example(*masked, len(first) + 2, label)

    def pair(
        self, dataset: Dataset, example: int, first: Ints, second: Ints, goal: int, rng: np.random.Generator
    ) -> tuple[Ints, Ints, int]:
        """Return the two segments and their label, which is 1 if the second comes from elsewhere."""
        if len(second) and rng.random() < 0.5:
            return first, second, 0
        # A held-out split of one document has to borrow. Training never does: it is refused fewer than two.
        pool = self.documents if len(self.documents) > 1 else range(dataset.documents_num)
        own = dataset.document_of(example)
        other = pool[rng.integers(len(pool) - 1)]
        other += other >= own
        start, stop = (dataset.examples[dataset.documents[document]] for document in (other, other + 1))
        sentences = map(dataset.item, range(rng.integers(start, stop), stop))
        return first, join(*next(_chunks(sentences, len, goal - len(first)))), 1

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        label, (first_end, end) = record[-2:]
        if label not in (0, 1) or first_end > end:
            raise ValueError("not a sentence pair")
        return _example(*self.mask_record(record, end, rng), first_end, label)


class AlbertDataLoader(BertDataLoader):
    """Serves masked pairs, half of them in the wrong order."""

    def pair(
        self, dataset: Dataset, example: int, first: Ints, second: Ints, goal: int, rng: np.random.Generator
    ) -> tuple[Ints, Ints, int]:
        """Return the two segments and their label, which is 1 if they are swapped."""
        return (second, first, 1) if rng.random() < 0.5 else (first, second, 0)


class BertTrainer(PretrainTrainer):
    """Trains the masked-token and sentence-pair heads together."""

    targets = ("mlm", "sp")
    log_fields = tuple((name, f"{name}:") for name in ("loss_mlm", "loss_sp", "acc_mlm", "acc_sp"))
    perplexity_of = ("loss_mlm",)


def _chunks(sentences: Iterable[Item], length_of: Callable[[Item], int], room: int) -> Iterator[list[Item]]:
    """Yield runs of at least one sentence, each ending as soon as it holds `room` tokens."""
    chunk, length = [], 0
    for sentence in sentences:
        chunk.append(sentence)
        if (length := length + length_of(sentence)) >= room:
            yield chunk
            chunk, length = [], 0
    if chunk:
        yield chunk


def _example(ids: Ints, originals: Answers, first_segment: int, label: int) -> Example:
    return Example({"src": Text(ids, first_segment)}, {"mlm": originals, "sp": Answers.of_sequence(label)})


def _trim(first: Ints, second: Ints, room: int, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Cut as if the longer side (the second on a tie) lost a token from either end, one at a time, until both fit."""

    def shorten(ids: Ints, length: int) -> Ints:
        start = rng.binomial(len(ids) - length, 0.5)
        return ids[start : start + length]

    first_length = min(len(first), max(room - len(second), (room + 1) // 2))
    return shorten(first, first_length), shorten(second, min(len(second), room - first_length))
