"""One example on the host, and how examples become a Batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from tencentpretrain.batch import Batch, Ints, Labels, Layout, Stream

Item = TypeVar("Item")


class Text(NamedTuple):
    """One sequence of a stream: its ids, and the image or speech that they may stand for."""

    ids: Ints
    first_segment: int | None = None  # Its length; the rest is the second segment. None if there is only one.
    media: np.ndarray | None = None  # An image [C, h, w] or speech [frames, bins]; its positions have ids too.
    positions: Ints | None = None  # If they do not count up from 0.
    segment: int | None = None  # The one that all of it is in, if not the first.
    unpooled: int = 0  # How many ids at its start pooling leaves out.
    repeated: int = 0  # How many ids at its start are those of the example's text before it.

    @property
    def segments(self) -> Ints:
        """Return the segment of each position."""
        boundary = len(self.ids) if self.first_segment is None else self.first_segment
        return (1 if self.segment is None else self.segment) + (np.arange(len(self.ids)) >= boundary)


class Answers(NamedTuple):
    """Holds labels, at positions of the example's output stream."""

    positions: Ints
    values: np.ndarray  # Ids, or real numbers; one per position, or a vector.

    @classmethod
    def from_position(cls, start: int, values: npt.ArrayLike) -> "Answers":
        """Label consecutive positions, from `start` on, with these ids."""
        values = np.asarray(values, dtype=np.int64)
        return cls(np.arange(start, start + len(values)), values)

    @classmethod
    def of_numbers(cls, values: npt.ArrayLike) -> "Answers":
        """Label the whole sequence with a vector of real numbers."""
        return cls(np.zeros(1, np.int64), np.array([values], np.float32))

    @classmethod
    def of_sequence(cls, value: int) -> "Answers":
        """Label the whole sequence with one id."""
        return cls.from_position(0, [value])


@dataclass(frozen=True)
class Example:
    """Holds the streams and labels of one example, named as in a Batch."""

    streams: Mapping[str, Text | list[Text]]
    """A list is several sequences, such as the choices of a question. Positions count on through them."""
    labels: dict[str, Answers]

    @property
    def tokens(self) -> int:
        """Count the tokens of all streams."""
        return sum(len(text.ids) for name in self.streams for text in self.texts(name))

    def texts(self, stream: str) -> list[Text]:
        """Return the sequences of a stream as a list, even if there is only one."""
        own = self.streams[stream]
        return own if isinstance(own, list) else [own]


Drawn = Example | Callable[[np.random.Generator | None], Example]
"""An example, or a way to make it when it is needed: at random for training, and plainly given None."""


def draw(example: Drawn, rng: np.random.Generator | None) -> Example:
    """Make the example, unless it is made already."""
    return example if isinstance(example, Example) else example(rng)


def join(*parts: int | Sequence[int] | Ints) -> Ints:
    """Put ids and runs of ids end to end."""
    return np.concatenate([np.asarray(part, dtype=np.int64).reshape(-1) for part in parts])


def seq2seq_example(source: Ints | Text, target: Ints) -> Example:
    """Make an example whose decoder reads each id of `target` but the last, and predicts the next."""
    streams = {"src": source if isinstance(source, Text) else Text(source), "tgt": Text(target[:-1])}
    return Example(streams, {"lm": Answers.from_position(0, target[1:])})


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`, of which the last may be shorter."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def collate(examples: Sequence[Example], seq_length: int | None = None) -> Batch:
    """Join examples into one batch, with each stream's sequences end to end."""
    streams = {}
    for name in examples[0].streams:
        texts = [text for example in examples for text in example.texts(name)]
        streams[name] = _stream(texts, seq_length)
    output = Batch(streams, {}).output
    starts = streams[output].layout.offsets[np.cumsum([0, *(len(example.texts(output)) for example in examples)])]
    labels = {}
    for name in examples[0].labels:
        answers = [example.labels[name] for example in examples]
        rows = [start + own.positions for start, own in zip(starts, answers, strict=False)]
        labels[name] = Labels(_tensor(rows), _tensor([own.values for own in answers]))
    return Batch(streams, labels)


def _stream(texts: list[Text], seq_length: int | None) -> Stream:
    ids, segments = _tensor([text.ids for text in texts]), _tensor([text.segments for text in texts])
    is_image = texts[0].media is not None and texts[0].media.ndim == 3 and texts[0].first_segment is None
    layout = Layout.of([len(text.ids) for text in texts], None if is_image else seq_length)  # Images are never padded.
    if positions := [text.positions for text in texts if text.positions is not None]:
        layout = Layout(layout.lengths, _tensor(positions), layout.width)
    media = [torch.from_numpy(text.media) for text in texts if text.media is not None]
    if not media or media[0].dim() == 3:
        unpooled = np.array([text.unpooled for text in texts]) if any(text.unpooled for text in texts) else None
        repeated = np.array([text.repeated for text in texts]) if any(text.repeated for text in texts) else None
        images = torch.stack(media) if media else None
        return Stream(ids, segments, layout, media=images, unpooled=unpooled, repeated=repeated)
    frames = torch.tensor(list(map(len, media)))
    return Stream(ids, segments, layout, media=torch.nn.utils.rnn.pad_sequence(media, batch_first=True), frames=frames)


def _tensor(parts: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.float32 if parts[0].dtype.kind == "f" else np.int64))
