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
    """A model of one tower serves as both."""

    def __init__(self, settings: Settings) -> None:
        self._runner, self.name = StoredModel(settings), settings["load_model_path"]
        if any(name.startswith("target.clr.encoder_") for name in self._runner.source.tensors):
            raise InputError(f"{self.name}: compares its sides through clr projections, so it is no text retriever")
        if self._runner.source.about.get("lacks_sentence_modules"):
            raise InputError(f"{self.name}: its vectors need modules, such as Dense, that cannot be imported")
        self._model = self._runner.load(["ict"], towers=True)
        self._model.config.check_length(settings["seq_length"])
        self._head = cast(IctTarget, self._model.targets["ict"])

    def encode(self, texts: Iterable[tuple[str, str]], side: int, tally: Tally) -> Iterator[Tensor]:
        """A batch of vectors at a time, from (title, text) pairs."""
        runner, name = self._runner, f"src_{side}"
        framed = (encode_passage(runner.tokenizer, *pair, runner.settings["seq_length"], tally) for pair in texts)
        for batch in runner.batches(Example({name: text}, {}) for text in framed):
            pooled = self._model.pooled(batch.streams[name], name, self._head.poolings[side])
            vectors = self._head.vectors(pooled, side).cpu()
            if not vectors.half().isfinite().all():
                raise Diverged(f"{self.name}: its vectors are not finite in 16 bits")
            yield vectors

    @functools.cached_property
    def identity(self) -> str:
        """Of the query tower, wherever it is stored and whatever its file is called."""
        model, tokenizer = self._model, self._runner.tokenizer
        side = model.config.side(QUERY)
        facts = [getattr(side, name) for name in _UNSEEN_IN_WEIGHTS]
        digest = hashlib.sha256(
            json.dumps([*facts, bool(side.retriever_temperature), tokenizer.encode(PROBE)]).encode()
        )
        tower = ("embedding.dual.embedding_0", "embedding.dual.stream_0_layer_norm", "encoder.encoder_0")
        for part in (*map(model.get_submodule, tower), self._head.query_projection):
            for _, weight in sorted(part.named_parameters()):
                digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()
