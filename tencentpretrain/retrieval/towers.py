"""A stored model as a retriever: texts in, vectors out."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.batch import Batch
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.example import Example
from tencentpretrain.data.sentences import SIDES, SentenceReader
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import Diverged, InputError
from tencentpretrain.inference.stored_model import StoredModel
from tencentpretrain.loading.prefixes import sentence_with_prefixes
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
        stated = stored.source.about.get("sentence", {})
        self._readers = self._readers_for(sentence_with_prefixes(stored.source) if for_search else stated)
        if not self.prefixes[PASSAGE] and any(map(stated.get("prompts", {}).get, ("passage", "corpus"))):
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

    @property
    def prefixes(self) -> list[str]:
        """These come before the texts of each side."""
        return [reader.prompt for reader in self._readers]

    def vectors(self, texts: Iterable[tuple[str, str]], side: int, tally: Tally) -> Tensor:
        """Return the vectors of (title, text) pairs."""
        stored, name = self.stored, f"src_{side}"
        framed = [self._readers[side].passage(*pair, stored.config.seq_length, tally) for pair in texts]

        def encode(batch: Batch) -> Tensor:
            return self._head.vectors(stored.model.pooled(batch.streams[name], name, self._head.poolings[side]), side)

        vectors = stored.predict(encode, [Example({name: one}, {}) for one in framed])
        if self._normalizes:
            vectors = F.normalize(vectors)
        if not vectors.half().isfinite().all():
            raise Diverged(f"{stored.name}: its vectors are not finite in 16 bits")
        return vectors

    def fit_index(self, identity: object) -> bool:
        """Say whether this model built an index. If it did so without its prompts or similarity, do without them."""
        if identity == self.identity:
            return True
        stated = self.stored.source.about.get("sentence", {})
        for sentence, normalizes in ((stated, self._normalizes), (None, False)):
            self._readers, self._normalizes = self._readers_for(sentence), normalizes
            if identity == self.identity:
                name = self.stored.name
                logger.warning(
                    "The index was built without the prompts or similarity of %s; rebuild it to use them", name
                )
                return True
        return False

    @property
    def identity(self) -> str:
        """This hash identifies the query tower, wherever it is stored and whatever its file is called."""
        facts = [fact for reader in self._readers for fact in (reader.prompt, reader.unpooled, reader.omits_sep)]
        facts.append(self._normalizes)
        if not any(facts):
            return self._query_weights
        return hashlib.sha256(json.dumps([self._query_weights, *facts]).encode()).hexdigest()

    @functools.cached_property
    def passage_identity(self) -> str:
        """And this one the weights of the passage tower."""
        is_shared = self.stored.model.config.tie_weights and len(set(self._head.poolings)) == 1
        return self._query_weights if is_shared else self._weights_of(PASSAGE)

    @functools.cached_property
    def _query_weights(self) -> str:
        return self._weights_of(QUERY)

    def _weights_of(self, side: int) -> str:
        model, config = self.stored.model, self.stored.model.config.side(side)
        facts = [getattr(config, name) for name in _UNSEEN_IN_WEIGHTS]
        facts += [bool(config.retriever_temperature), self.stored.tokenizer.encode(PROBE)]
        facts += [act for act in config.dense_acts if act != "linear"]
        digest = hashlib.sha256(json.dumps(facts).encode())
        tower = (
            f"embedding.dual.embedding_{side}",
            f"embedding.dual.stream_{side}_layer_norm",
            f"encoder.encoder_{side}",
        )
        projection = self._head.context_projection if side else self._head.query_projection
        for part in (*map(model.get_submodule, tower), self._head.dense, projection):
            for _, weight in sorted(part.named_parameters()):
                digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.hexdigest()

    def _readers_for(self, sentence: Mapping[str, Any] | None) -> list[SentenceReader]:
        return [SentenceReader(self.stored.tokenizer, sentence, name) for name in SIDES]
