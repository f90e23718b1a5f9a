"""A stored model as a retriever: texts in, vectors out."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Example
from tencentpretrain.data.sentences import SIDES, SentenceReader
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.loading.towers import untuned_sentence
from tencentpretrain.targets.retrieval import IctTarget
from tencentpretrain.tokenizers.base import PROBE

logger = logging.getLogger(__name__)

QUERY, PASSAGE = 0, 1
# What shapes a query's vector and leaves no trace in the weights.
_UNSEEN_IN_WEIGHTS = ("pooling", "heads_num", "layers_num", "hidden_act", "mask", "layernorm_positioning")


class Towers:
    """Encodes queries and passages. A model of one tower serves for both.

    With `for_search`, the product of two vectors ranks as the model's own similarity does.
    """

    def __init__(self, settings: Settings, for_search: bool = True) -> None:
        self.stored = stored = StoredModel(settings)
        if any(name.startswith("target.clr.encoder_") for name in stored.source.tensors):
            raise InputError(f"{stored.name}: compares its sides through clr projections, so it is no text retriever")
        stored.source.check_sentence_vectors()
        model = stored.load(["ict"], towers=True)
        model.config.check_length(stored.config.seq_length)
        self._head = cast(IctTarget, model.targets["ict"])
        sentence = stored.source.about.get("sentence", {})
        self._readers = [SentenceReader(stored.tokenizer, sentence, name) for name in SIDES]
        if not self._readers[PASSAGE].prompt and any(map(sentence.get("prompts", {}).get, ("passage", "corpus"))):
            logger.warning("%s: passages get no prompt, since none of its prompts is named document", stored.name)
        self._normalizes = for_search and self._needs_normalizing()

    def _needs_normalizing(self) -> bool:
        similarity = untuned_sentence(self.stored.source).get("similarity", "dot")
        is_normalized = bool(self.stored.model.config.retriever_temperature)
        if self.stored.settings.is_given("retriever_temperature") or similarity in ("dot", "dot_product"):
            return False
        if similarity == "cosine" or (similarity == "euclidean" and is_normalized):
            return not is_normalized
        raise InputError(
            f"{self.stored.name}: has similarity_fn_name {similarity}, but an index ranks by products; "
            "--retriever_temperature 0 ranks by those, and 0.05 by the cosine"
        )

    def encode(self, texts: Iterable[tuple[str, str]], side: int, tally: Tally) -> Iterator[Tensor]:
        """Yield the vectors of (title, text) pairs, a batch at a time."""
        stored, name = self.stored, f"src_{side}"
        framed = (self._readers[side].passage(*pair, stored.config.seq_length, tally) for pair in texts)
        for batch in stored.batches(Example({name: text}, {}) for text in framed):
            pooled = stored.model.pooled(batch.streams[name], name, self._head.poolings[side])
            vectors = self._head.vectors(pooled, side).cpu()
            if self._normalizes:
                vectors = F.normalize(vectors)
            if not vectors.half().isfinite().all():
                raise Diverged(f"{stored.name}: its vectors are not finite in 16 bits")
            yield vectors

    def fit_index(self, identity: object) -> bool:
        """Say whether this model built an index. If it did so without its prompts or similarity, do without them."""
        if identity == self._weights_identity != self.identity:
            name = self.stored.name
            logger.warning("The index was built without the prompts or similarity of %s; rebuild it to use them", name)
            self._readers, self._normalizes = [SentenceReader(self.stored.tokenizer, None)] * 2, False
        return identity == self.identity

    @property
    def identity(self) -> str:
        """This hash identifies the query tower, wherever it is stored and whatever its file is called."""
        facts = [fact for reader in self._readers for fact in (reader.prompt, reader.unpooled, reader.omits_sep)]
        facts.append(self._normalizes)
        if not any(facts):
            return self._weights_identity
        return hashlib.sha256(json.dumps([self._weights_identity, *facts]).encode()).hexdigest()

    @functools.cached_property
    def _weights_identity(self) -> str:
        model, side = self.stored.model, self.stored.model.config.side(QUERY)
        facts = [getattr(side, name) for name in _UNSEEN_IN_WEIGHTS]
        facts += [bool(side.retriever_temperature), self.stored.tokenizer.encode(PROBE)]
        digest = hashlib.sha256(json.dumps(facts).encode())
        tower = ("embedding.dual.embedding_0", "embedding.dual.stream_0_layer_norm", "encoder.encoder_0")
        for part in (*map(model.get_submodule, tower), self._head.query_projection):
            for _, weight in sorted(part.named_parameters()):
                digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()
