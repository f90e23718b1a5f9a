"""What flows between the data and the model. There is no padding: B sequences lie end to end in T rows.

Shapes are noted as: T real tokens, B sequences, L the longest of them, D any width, N labels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tencentpretrain.batch.kv_cache import Cache

Ints = npt.NDArray[np.int64]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting: a copy from ordinary memory would wait for all of a GPU's queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Layout:
    """Says where each sequence lies in the flat stream. Lengths stay on the host, so no shape waits for the device."""

    lengths: Ints  # [B]
    positions: Tensor  # [T], each token's position in its sequence
    width: int  # The seq_length that the original would have padded to. Backward RNNs depend on it.

    @classmethod
    def of(cls, lengths: npt.ArrayLike, width: int | None = None) -> "Layout":
        """Lay sequences of these lengths end to end, with positions that count from 0 in each."""
        lengths = np.asarray(lengths, dtype=np.int64)
        positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        return cls(lengths, torch.from_numpy(positions), max(width or 0, int(lengths.max(initial=0))))

    @functools.cached_property
    def offsets(self) -> Ints:
        """Return the bounds [B + 1]: sequence b is rows offsets[b] to offsets[b + 1]."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @property
    def tokens(self) -> int:
        """Return T, the number of rows in the stream."""
        return len(self.positions)

    @property
    def longest(self) -> int:
        """Return L, or 0 if there is no sequence."""
        return int(self.lengths.max(initial=0))

    @property
    def is_full(self) -> bool:
        """Tell whether every sequence has the whole width, so that the stream is a rectangle as it lies."""
        return self.tokens == len(self.lengths) * self.width

    def tensor(self, host: npt.NDArray[np.generic]) -> Tensor:
        """Send an array to the device that this layout is on."""
        return send(torch.from_numpy(host), self.positions.device)

    def slots(self, width: int) -> Tensor:
        """Return where each token lies in a flattened [B, width] rectangle, as [T]."""
        return self.tensor(np.flatnonzero(np.arange(width) < self.lengths[:, None]))

    def pad(self, flat: Tensor, fill: float = 0, width: int | None = None) -> Tensor:
        """Spread [T, ...] over [B, L, ...], with `fill` past the end of each sequence."""
        width = width or self.longest
        padded = flat.new_full((len(self.lengths) * width, *flat.shape[1:]), fill)
        return padded.index_copy(0, self.slots(width), flat).unflatten(0, (len(self.lengths), width))

    def unpad(self, padded: Tensor) -> Tensor:
        """Gather the real tokens of [B, L, ...] into [T, ...]."""
        return padded.flatten(0, 1).index_select(0, self.slots(padded.shape[1]))

    def to(self, device: torch.device) -> "Layout":
        """Return a copy whose positions are on `device`."""
        return Layout(self.lengths, send(self.positions, device), self.width)


class Section(NamedTuple):
    """The layers of the encoder that one stage of a pipeline runs."""

    layers: range
    states: Tensor | None
    """What the stage before has made of the stream, as [T, H]. The first stage embeds it."""


@dataclass(frozen=True)
class Stream:
    """Holds one input of the model."""

    ids: Tensor  # [T]
    segments: Tensor  # [T], 1 or 2
    layout: Layout
    cache: Cache | None = None
    """In generation: what attention has seen of these sequences."""
    media: Tensor | None = None
    """Images [B, C, h, w], as bytes or already normalised; or speech features [B, frames, bins], padded with zeros."""
    frames: Tensor | None = None  # [B], of the speech.
    unpooled: Ints | None = None
    """For each sequence, how many tokens at its start pooling leaves out: those of a prompt."""
    section: Section | None = None
    repeated: Ints | None = None
    """For each sequence, how many tokens at its start are those of the sequence before it."""

    def with_padding(self, pad_id: int) -> "Stream":
        """Return the same sequences with their padding spelled out as tokens of segment 0."""
        width = self.layout.width
        full = Layout.of(np.full_like(self.layout.lengths, width)).to(self.ids.device)
        ids, segments = self.layout.pad(self.ids, pad_id, width), self.layout.pad(self.segments, 0, width)
        return Stream(ids.flatten(), segments.flatten(), full)

    def split(self, size: int) -> Iterator["Stream"]:
        """Yield parts of `size` sequences each, without the cache."""
        layout = self.layout
        for first in range(0, len(layout.lengths), size):
            part = slice(first, first + size)
            lengths = layout.lengths[part]
            rows = slice(layout.offsets[first], layout.offsets[first + len(lengths)])
            media, frames = (None if whole is None else whole[part] for whole in (self.media, self.frames))
            own = Layout(lengths, layout.positions[rows], layout.width)
            unpooled = None if self.unpooled is None else self.unpooled[part]
            yield Stream(self.ids[rows], self.segments[rows], own, None, media, frames, unpooled)

    def to(self, device: torch.device) -> "Stream":
        """Return a copy on `device` that shares the cache."""
        media, frames = (None if tensor is None else send(tensor, device) for tensor in (self.media, self.frames))
        ids, segments = send(self.ids, device), send(self.segments, device)
        return dataclasses.replace(
            self, ids=ids, segments=segments, layout=self.layout.to(device), media=media, frames=frames
        )


@dataclass(frozen=True)
class Labels:
    """Says what to predict, and at which rows of the output stream. A sequence's label sits at its first row."""

    rows: Tensor  # [N]
    values: Tensor  # [N]

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device) -> "Labels":
        """Return a copy whose rows and values are on `device`."""
        return Labels(send(self.rows, device), send(self.values, device))


@dataclass(frozen=True)
class Batch:
    """Streams are `src`, with `tgt` for a decoder, or `src_0` and `src_1`. Labels go by their loss term's name."""

    streams: Mapping[str, Stream]
    labels: Mapping[str, Labels]
    is_filler: bool = False
    """Whether it counts for nothing, and only keeps a rank without examples in step with the others."""
    criterion: Callable[..., dict[str, Any]] | None = None
    """Stands in for a token head's own loss. It gets that loss as a TokenLoss, to call as it needs."""

    @property
    def output(self) -> str:
        """Return the name of the stream that the labels' rows refer to."""
        return "tgt" if "tgt" in self.streams else next(iter(self.streams))

    @property
    def tokens(self) -> int:
        """Count the tokens of all streams; a filler has none."""
        return 0 if self.is_filler else sum(stream.layout.tokens for stream in self.streams.values())

    def to(self, device: torch.device) -> "Batch":
        """Return a copy whose streams and labels are on `device`."""
        streams = {name: stream.to(device) for name, stream in self.streams.items()}
        labels = {name: own.to(device) for name, own in self.labels.items()}
        return dataclasses.replace(self, streams=streams, labels=labels)


class LossTerm(NamedTuple):
    """Holds a sum and a count, never a mean: terms then add exactly across uneven batches.

    It is a tuple because DeepSpeed hooks the backward pass onto the tensors that it finds in a module's output.
    """

    total: Tensor
    count: int  # type: ignore[assignment]
    correct: Tensor
    """The hits. A term that tallies more than those makes it a vector that begins with them."""

    @classmethod
    def of(cls, total: float, count: float, correct: float, *more: float) -> "LossTerm":
        """Rebuild a term from the plain numbers that `numbers` gave."""
        tallies = torch.tensor([correct, *more] if more else correct, dtype=torch.float64).long()
        return cls(torch.tensor(total, dtype=torch.float64), int(count), tallies)

    def numbers(self) -> list[float]:
        """Return the total, the count and the tallies as plain numbers, for `of`."""
        return [self.total.item(), self.count, *self.correct.flatten().tolist()]


Terms = dict[str, LossTerm]
Metrics = dict[str, Any]  # Numbers, but for a classifier's confusion matrix.


def add_terms(sums: Terms, terms: Terms) -> Terms:
    """Add `terms` to the running `sums`, outside autograd."""
    added = {}
    for name, term in terms.items():
        total, count, correct = sums.get(name, (0, 0, 0))
        added[name] = LossTerm(total + term.total.detach().double(), count + term.count, correct + term.correct)
    return added


def metrics_of(terms: Terms) -> Metrics:
    """Return `loss` and `acc`; for several terms, their summed `loss`, and `loss_<term>` and `acc_<term>`."""
    losses = {name: term.total.item() / max(1, term.count) for name, term in terms.items()}
    accuracies = {name: term.correct.flatten()[0].item() / max(1, term.count) for name, term in terms.items()}
    if len(terms) == 1:
        return {"loss": sum(losses.values()), "acc": sum(accuracies.values())}
    named_losses = {f"loss_{name}": loss for name, loss in losses.items()}
    named_accuracies = {f"acc_{name}": accuracy for name, accuracy in accuracies.items()}
    return {"loss": sum(losses.values()), **named_losses, **named_accuracies}
