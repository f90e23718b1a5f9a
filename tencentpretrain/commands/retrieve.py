"""Commands that index and search passages."""

import time

from tencentpretrain.commands.table import command
from tencentpretrain.config import data, groups, retrieval
from tencentpretrain.config.settings import Settings


@command(retrieval.IndexConfig, retrieval.PassageConfig, *groups.RETRIEVER, leader_only=True)
def build_index(settings: Settings) -> None:
    """Index documents, for search by meaning and by words."""
    from tencentpretrain.retrieval import indexing

    indexing.build_index(settings)


@command(retrieval.QueryConfig, retrieval.LookupConfig, *groups.RETRIEVER)
def search(settings: Settings) -> None:
    """Find the passages that answer queries."""
    from tencentpretrain.retrieval import search

    search.search(settings)


@command(retrieval.AdaptConfig, retrieval.PrefixConfig, data.ReadingConfig, *groups.TOKENIZER, *groups.MODEL)
def adapt_retriever(settings: Settings) -> None:
    """Make a retriever better on your documents, without labels."""
    started, config = time.monotonic(), settings.build(retrieval.AdaptConfig)  # Its faults need not wait for torch.
    from tencentpretrain.workflows import preflight

    preflight.check_apart(config.corpus_path, config.output_model_path)
    from tencentpretrain.adapting import run

    run.adapt_retriever(settings, started)


@command(retrieval.QuestionsConfig, *groups.RETRIEVER)
def evaluate_retriever(settings: Settings) -> None:
    """Score a retriever on judged queries or on questions, beside BM25."""
    from tencentpretrain.retrieval import evaluate

    evaluate.evaluate_retriever(settings)
