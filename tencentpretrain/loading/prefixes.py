"""What a retriever puts before queries and passages."""

import logging
import re
from typing import Any

from tencentpretrain.config.retrieval import PrefixConfig
from tencentpretrain.config.settings import Source
from tencentpretrain.loading.source import ModelSource

logger = logging.getLogger(__name__)

# These families state theirs only in their model cards.
_BY_NAME = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": ("query: ", "passage: "),
    r"bge-(small|base|large)-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
}


def sentence_with_prefixes(source: ModelSource) -> dict[str, Any]:
    """Return what the model says of its vectors, with the prompts `query` and `document` that a search needs."""
    sentence = source.about.get("sentence", {})
    prompts = sentence.get("prompts", {}).copy()
    if not any(prompts.values()):
        _add_known_prefixes(source)
    if passage := next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), None):
        prompts["document"] = passage
    config = source.settings.build(PrefixConfig)
    for name, prefix in (("query", config.query_prefix), ("document", config.passage_prefix)):
        if prefix is not None:
            prompts[name] = prefix
    return sentence | {"prompts": prompts} if prompts else sentence


def _add_known_prefixes(source: ModelSource) -> None:
    name = re.split("[/:]", str(source.stored[0]))[-1].partition("@")[0]
    for pattern, (query, passage) in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            logger.info("%s is trained with %r before queries and %r before passages", name, query, passage)
            source.settings.add(Source.DERIVED, {"query_prefix": query, "passage_prefix": passage}, name)
