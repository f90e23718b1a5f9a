"""Continue prompts with a language model, or write targets for sources with an encoder-decoder."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from tencentpretrain.batch import Batch, Labels, Layout, Stream
from tencentpretrain.batch.kv_cache import Cache
from tencentpretrain.config.tools import SamplingConfig
from tencentpretrain.data.example import Example, Text, collate, join
from tencentpretrain.encoders.transformer import TransformerEncoder
from tencentpretrain.errors import Diverged
from tencentpretrain.model import Model
from tencentpretrain.runtime.shards import is_sharded

Ids = list[int]
StopIds = Collection[int]
Ban = Callable[[int], Sequence[int | slice]]
"""The ids that may not come next, given how many have been written."""
Watch = Callable[[Ids], None]
"""Sees a text's new ids whenever they have grown. Beam search has none to show until it ends."""


@dataclasses.dataclass(frozen=True)
class Request:
    """Asks for one text to be written."""

    start: Ids  # The prompt, or the decoder's first ids.
    limit: int  # Most new tokens.
    source: Ids | Text | None = None
    number: int = 0  # Keys its random draws, so that the result does not depend on the batch.


class Continuation:
    """Scores the next token of several growing sequences. Call `logits` and `advance` in turn."""

    def __init__(
        self, model: Model, requests: Sequence[Request], use_cache: bool = True, banned: Ban | None = None
    ) -> None:
        self._banned, self._written = banned, 0
        self._model, self._device = model, next(model.parameters()).device
        self._ids = [list(request.start) for request in requests]
        self._prompt_lengths = [len(ids) for ids in self._ids]
        # Other encoders have no keys and values, and read each sequence again at every step.
        can_cache = model.decoder is not None or isinstance(model.encoder, TransformerEncoder)
        capacity = max(len(request.start) + request.limit for request in requests)
        self._cache = Cache(capacity) if use_cache and can_cache else None
        sources = (request.source for request in requests if request.source is not None)
        texts = [source if isinstance(source, Text) else Text(join(source)) for source in sources]
        self._set_sources([text._replace(media=None) for text in texts])  # Later passes need only their lengths.
        if texts:
            self._encoded = model.states(Batch({"src": self._stream(texts)}, {}), "src")

    def logits(self) -> Tensor:
        """Return the scores [B, V] of each sequence's next token, with -inf for the banned ids."""
        model, stream = self._model, self._next_stream()
        last_rows = stream.layout.tensor(stream.layout.offsets[1:] - 1)
        if self._source is None:
            states = model.states(Batch({"src": stream}, {}), "src", last_rows)
        else:
            states = model.decode(stream, self._encoded, self._source, last_rows)
        batch = Batch({"src": stream}, {"lm": Labels(last_rows, last_rows)})
        logits = model.targets["lm"](batch, [states], True)["lm"].float()
        if not logits.sum().isfinite():
            raise Diverged("the model's outputs are not finite")
        if self._banned is not None:
            for ids in self._banned(self._written):
                logits[:, ids] = -torch.inf
        return logits

    def penalized(self, scores: Tensor, penalty: float) -> Tensor:
        """Make the tokens that each sequence already holds less likely (Keskar et al. 2019)."""
        if penalty != 1:
            for row, ids in zip(scores, self._ids, strict=True):
                seen = torch.tensor(sorted(set(ids)), device=scores.device)
                row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        return scores

    def advance(self, kept: Sequence[int], tokens: Sequence[int]) -> None:
        """Go on with the sequences `kept`, which may repeat, each with its new token."""
        self._written += 1
        if list(kept) != list(range(len(self._ids))):
            self._prompt_lengths = [self._prompt_lengths[number] for number in kept]
            if self._cache is not None:
                self._cache.select(torch.tensor(kept, device=self._device))
            elif self._source is not None:  # With a cache, the encoder's output is read only in the first pass.
                offsets = self._source.layout.offsets
                rows = np.concatenate([np.arange(*offsets[number : number + 2]) for number in kept])
                self._encoded = self._encoded[self._source.layout.tensor(rows)]
            if self._source is not None:
                self._set_sources([self._sources[number] for number in kept])
        self._ids = [[*self._ids[number], token] for number, token in zip(kept, tokens, strict=True)]

    def _set_sources(self, sources: list[Text]) -> None:
        self._sources = sources
        self._source = self._stream(sources) if sources else None

    def _next_stream(self) -> Stream:
        # What a prefix model writes is its second segment.
        has_prefix = self._model.config.mask == "causal_with_prefix" and self._source is None
        lengths = [len(ids) for ids in self._ids]
        if self._cache is None or self._written == 0:
            pairs = zip(self._ids, self._prompt_lengths, strict=True)
            stream = self._stream([Text(join(ids), length if has_prefix else None) for ids, length in pairs])
        else:
            newest = torch.tensor([ids[-1] for ids in self._ids])
            layout = Layout(np.ones(len(lengths), dtype=np.int64), torch.tensor(lengths) - 1, 1)
            stream = Stream(newest, torch.full_like(newest, 2 if has_prefix else 1), layout).to(self._device)
        if self._cache is not None:
            self._cache.begin_pass(torch.from_numpy(stream.layout.lengths), stream.layout.positions, max(lengths))
        return dataclasses.replace(stream, cache=self._cache)

    def _stream(self, texts: list[Text]) -> Stream:
        return collate([Example({"src": text}, {}) for text in texts]).streams["src"].to(self._device)


def generate(
    model: Model,
    requests: Sequence[Request],
    config: SamplingConfig,
    stop_ids: StopIds,
    banned: Ban | None = None,
    watch: Watch | None = None,
) -> list[Ids]:
    """Return the new ids of each request, with the end token if one came."""
    # Weights that were gathered in inference mode could not be trained afterwards.
    with torch.inference_mode(not any(map(is_sharded, model.parameters()))), torch.no_grad():
        continuation = Continuation(model.eval(), requests, banned=banned)
        if config.beam_width > 1:
            return _search_beams(continuation, requests, config, stop_ids)
        return _sample(continuation, requests, config, stop_ids, watch)


def _sample(
    continuation: Continuation,
    requests: Sequence[Request],
    config: SamplingConfig,
    stop_ids: StopIds,
    watch: Watch | None,
) -> list[Ids]:
    outputs: list[Ids] = [[] for _ in requests]
    generators = [np.random.default_rng((config.seed, request.number)) for request in requests]
    active = list(range(len(requests)))
    while True:
        logits = continuation.penalized(continuation.logits(), config.repetition_penalty)
        if config.is_greedy:
            tokens = logits.argmax(1).tolist()
        else:
            draws = torch.tensor([generators[number].random() for number in active], device=logits.device)
            tokens = choose_tokens(logits, draws, config).tolist()
        kept = []
        for row, (number, token) in enumerate(zip(active, tokens, strict=True)):
            outputs[number].append(token)
            if watch:
                watch(outputs[number])
            if token not in stop_ids and len(outputs[number]) < requests[number].limit:
                kept.append(row)
        if not kept:
            return outputs
        continuation.advance(kept, [tokens[row] for row in kept])
        active = [active[row] for row in kept]


def choose_tokens(logits: Tensor, draws: Tensor, config: SamplingConfig) -> Tensor:
    """Keep the top_k best, then the fewest whose mass exceeds top_p, and pick by a uniform draw per row."""
    best, ids = logits.topk(min(config.top_k or logits.shape[1], logits.shape[1]))
    chances = ((best - best[:, :1]).double() / config.temperature).softmax(1)
    if config.top_p:
        chances *= chances.cumsum(1) - chances <= config.top_p
    cumulative = chances.cumsum(1)
    return ids.gather(1, torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:]))[:, 0]


@dataclasses.dataclass
class _Search:
    """Holds one request's beams. Scores are sums of log-probabilities, divided by the length once a text ends."""

    limit: int
    running: list[tuple[float, Ids]] = dataclasses.field(default_factory=lambda: [(0.0, [])])
    finished: list[tuple[float, Ids]] = dataclasses.field(default_factory=list)

    def step(self, log_chances: Tensor, config: SamplingConfig, stop_ids: StopIds) -> list[tuple[int, int]]:
        """Return the beams that go on, each as the beam that it extends and its new token."""
        width, length = config.beam_width, len(self.running[0][1]) + 1
        totals = log_chances + torch.tensor([score for score, _ in self.running], device=log_chances.device)[:, None]
        scores, places = totals.flatten().topk(min(totals.numel(), width * (1 + max(1, len(stop_ids)))))
        running: list[tuple[float, Ids]] = []
        moves = []
        for rank, (score, place) in enumerate(zip(scores.tolist(), places.tolist(), strict=True)):
            beam, token = divmod(place, totals.shape[1])
            ids = [*self.running[beam][1], token]
            if token in stop_ids or length == self.limit:
                if rank < width:
                    self.finished.append((score / length**config.length_penalty, ids))
            elif len(running) < width:
                running.append((score, ids))
                moves.append((beam, token))
        self.finished = sorted(self.finished, key=lambda one: -one[0])[:width]
        to_beat = self.finished[-1][0] if len(self.finished) == width else -math.inf
        can_improve = bool(running) and running[0][0] / length**config.length_penalty > to_beat
        self.running = running if can_improve else []
        return moves if can_improve else []


def _search_beams(
    continuation: Continuation, requests: Sequence[Request], config: SamplingConfig, stop_ids: StopIds
) -> list[Ids]:
    searches = [_Search(request.limit) for request in requests]
    while active := [search for search in searches if search.running]:
        log_chances = continuation.penalized(continuation.logits().log_softmax(1), config.repetition_penalty)
        moves, first_row = [], 0
        for search, own in zip(active, log_chances.split([len(search.running) for search in active]), strict=True):
            moves += [(first_row + beam, token) for beam, token in search.step(own, config, stop_ids)]
            first_row += len(own)
        if moves:
            continuation.advance(*zip(*moves, strict=True))
    return [search.finished[0][1] for search in searches]
