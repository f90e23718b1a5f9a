"""A stored model as a retriever: texts in, vectors out."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Example
from tencentpretrain.data.passages import encode_passage
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.targets.retrieval import IctTarget
from tencentpretrain.tokenizers.base import PROBE

QUERY, PASSAGE = 0, 1
# What shapes a query's vector and leaves no trace in the weights.
_UNSEEN_IN_WEIGHTS = ("pooling", "heads_num", "layers_num", "hidden_act", "mask", "layernorm_positioning")


class Towers:
    """Encodes queries and passages. A model of one tower serves for both."""

    def __init__(self, settings: Settings) -> None:
        self.stored = stored = StoredModel(settings)
        if any(name.startswith("target.clr.encoder_") for name in stored.source.tensors):
            raise InputError(f"{stored.name}: compares its sides through clr projections, so it is no text retriever")
        if stored.source.about.get("lacks_sentence_modules"):
            raise InputError(f"{stored.name}: its vectors need modules, such as Dense, that cannot be imported")
        model = stored.load(["ict"], towers=True)
        model.config.check_length(stored.config.seq_length)
        self._head = cast(IctTarget, model.targets["ict"])

    def encode(self, texts: Iterable[tuple[str, str]], side: int, tally: Tally) -> Iterator[Tensor]:
        """Yield the vectors of (title, text) pairs, a batch at a time."""
        stored, name = self.stored, f"src_{side}"
        framed = (encode_passage(stored.tokenizer, *pair, stored.config.seq_length, tally) for pair in texts)
        for batch in stored.batches(Example({name: text}, {}) for text in framed):
            pooled = stored.model.pooled(batch.streams[name], name, self._head.poolings[side])
            vectors = self._head.vectors(pooled, side).cpu()
            if not vectors.half().isfinite().all():
                raise Diverged(f"{stored.name}: its vectors are not finite in 16 bits")
            yield vectors

    @functools.cached_property
    def identity(self) -> str:
        """This hash identifies the query tower, wherever it is stored and whatever its file is called."""
        model, side = self.stored.model, self.stored.model.config.side(QUERY)
        facts = [getattr(side, name) for name in _UNSEEN_IN_WEIGHTS]
        facts += [bool(side.retriever_temperature), self.stored.tokenizer.encode(PROBE)]
        digest = hashlib.sha256(json.dumps(facts).encode())
        tower = ("embedding.dual.embedding_0", "embedding.dual.stream_0_layer_norm", "encoder.encoder_0")
        for part in (*map(model.get_submodule, tower), self._head.query_projection):
            for _, weight in sorted(part.named_parameters()):
                digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()
