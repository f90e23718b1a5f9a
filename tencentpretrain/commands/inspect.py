"""Commands that describe and score what is stored."""

from tencentpretrain.commands.table import command
from tencentpretrain.config import data, groups, tools
from tencentpretrain.config.settings import Settings


@command(tools.InfoConfig)
def info(settings: Settings) -> None:
    """Describe a dataset, checkpoint, state or index."""
    from tencentpretrain.tools.info import describe

    describe(settings)


@command(tools.EvaluateConfig, tools.LoadConfig, data.ReadingConfig, *groups.EXAMPLES, *groups.MODEL)
def evaluate(settings: Settings) -> None:
    """Score a model on a dataset or a text."""
    from tencentpretrain.tools import evaluate

    evaluate.evaluate(settings)


@command(tools.ReportConfig)
def report(settings: Settings) -> None:
    """Compare runs on one HTML page."""
    from tencentpretrain.tools.report import write_report

    write_report(settings)


@command(tools.NeighboursConfig, tools.CandidatesConfig, *groups.RUN_MODEL, is_minor=True)
def topn_words_dep(settings: Settings) -> None:
    """List the nearest words in context."""
    from tencentpretrain.tools import features

    features.topn_words_dep(settings)


@command(tools.NeighboursConfig, tools.WordTableConfig, data.EncodingConfig, *groups.TOKENIZER, is_minor=True)
def topn_words_indep(settings: Settings) -> None:
    """List the nearest words in the word table."""
    from tencentpretrain.tools import words

    words.topn_words_indep(settings)


@command(tools.EmbeddingsConfig, tools.WordTableConfig, data.EncodingConfig, *groups.TOKENIZER, is_minor=True)
def extract_embeddings(settings: Settings) -> None:
    """Write the word table as word2vec text."""
    from tencentpretrain.tools import words

    words.extract_embeddings(settings)


@command(tools.DiffVocabConfig, is_minor=True)
def diff_vocab(settings: Settings) -> None:
    """Compare two vocabularies."""
    from tencentpretrain.tools import words

    words.diff_vocab(settings)
