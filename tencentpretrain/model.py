"""The five-part model: embedding, encoder, optionally tgt_embedding and decoder, and targets."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tencentpretrain.batch import Batch, Stream
from tencentpretrain.config import ModelConfig
from tencentpretrain.layers.attention_plan import select_rows
from tencentpretrain.layers.pooling import pool, pooled_rows
from tencentpretrain.targets import Read, Target


class Model(nn.Module):
    """Runs the parts on a batch, and computes only the states that the targets read."""

    def __init__(
        self,
        config: ModelConfig,
        embedding: nn.Module,
        encoder: nn.Module,
        tgt_embedding: nn.Module | None,
        decoder: nn.Module | None,
        targets: Mapping[str, Target],
    ) -> None:
        super().__init__()
        self.config = config
        self.embedding = embedding
        self.encoder = encoder
        self.tgt_embedding = tgt_embedding
        self.decoder = decoder
        self.target = nn.ModuleDict(targets)
        self.targets = cast(Mapping[str, Target], self.target._modules)  # A typed view, which sees a replaced head.
        self.chunk_size: int | None = None  # Set by the engine, for --contrastive_chunk_size.

    def forward(self, batch: Batch, predict: bool = False) -> dict[str, Any]:
        """Return a LossTerm per term name or, with `predict`, its logits. Every head runs, on zero rows if need be."""
        reads = [target.reads(batch) for target in self.targets.values()]
        wanted = defaultdict(list)
        for read in itertools.chain(*reads):
            wanted[read.stream, read.pooling].append(read)
        states = {key: iter(self._read(batch, *key, own)) for key, own in wanted.items()}
        outputs: dict[str, Any] = {}
        for target, own in zip(self.targets.values(), reads, strict=True):
            outputs |= target(batch, [next(states[read.stream, read.pooling]) for read in own], predict)
        return outputs

    def states(self, batch: Batch, name: str, rows: Tensor | None = None) -> Tensor:
        """Return the final states [rows, H] of the stream `name`."""
        stream = batch.streams[name]
        if name == "tgt":
            return self.decode(stream, self.states(batch, "src"), batch.streams["src"], rows)
        side = {"src": (), "src_0": (0,), "src_1": (1,)}[name]
        encoder = self.encoder.get_submodule(f"encoder_{side[0]}") if side else self.encoder
        if encoder.reads_padding:
            rows = select_rows(stream.layout.slots(stream.layout.width), rows)
            stream = stream.with_padding(self.config.pad_id)
        if stream.section is not None and stream.section.states is not None:
            return encoder(stream.section.states, stream, rows)
        return encoder(self.embedding(stream, *side), stream, rows)

    def pooled(self, stream: Stream, name: str, pooling: str) -> Tensor:
        """Return a vector per sequence of the stream `name`, as [B, H]."""

        def encode(part: Stream) -> Tensor:
            states = self.states(Batch({name: part}, {}), name, pooled_rows(part, pooling))
            return pool(states, part, pooling, self.config.unweighted_pooling)

        if self.chunk_size is None or len(stream.layout.lengths) <= self.chunk_size:
            return encode(stream)
        # Gradient caching (Gao et al. 2021): the loss gives each vector's gradient, then each chunk is encoded again.
        # As a checkpoint it stays one backward pass, which every engine understands. The empty tensor tells
        # `checkpoint` which device's random state to replay.
        anchor = stream.ids[:0]
        parts = stream.split(self.chunk_size)
        return torch.cat([checkpoint(lambda part, _: encode(part), one, anchor, use_reentrant=False) for one in parts])

    def decode(self, stream: Stream, encoded: Tensor, source: Stream, rows: Tensor | None = None) -> Tensor:
        """Return the decoder's states [rows, H], given the encoder's states of `source`."""
        assert self.decoder is not None and self.tgt_embedding is not None
        return self.decoder(self.tgt_embedding(stream), stream, encoded, source, rows)

    def _read(self, batch: Batch, name: str, pooling: str | None, reads: list[Read]) -> list[Tensor]:
        """One pass serves all reads of a stream, and finishes only their rows if they are fewer than all."""
        if pooling is not None:
            return [self.pooled(batch.streams[name], name, pooling)] * len(reads)
        chosen = [read.rows for read in reads if read.rows is not None]
        sizes = [len(rows) for rows in chosen]
        if len(chosen) == len(reads) and sum(sizes) < batch.streams[name].layout.tokens:
            return list(self.states(batch, name, torch.cat(chosen)).split(sizes))
        every_row = self.states(batch, name)
        return [select_rows(every_row, read.rows) for read in reads]
