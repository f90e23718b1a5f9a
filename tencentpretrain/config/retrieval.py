"""Declare the settings of indexing and search."""

from tencentpretrain.config.options import REQUIRED, Config, option
from tencentpretrain.config.tools import LoadConfig, ResultConfig

_FAISS = {"faiss": True}


class TowerConfig(LoadConfig):
    """Model"""

    batch_size: int = option(128, "texts per batch", minimum=1, maximum=10_000_000, also=("indexer_batch_size",))
    seq_length: int = option(
        256, "most tokens in a text; checkpoints carry theirs", minimum=5, also=("retriever_seq_length",)
    )


class IndexConfig(ResultConfig):
    """Indexing"""

    index_path: str = option(REQUIRED, "index to write", also=("embedding_path",), writes="result")
    evidence_path: str = option(
        REQUIRED, "table of passages: text, and perhaps id and title", also=("evidence_data_path",)
    )
    faiss: bool = option(False, "also store a FAISS index, for approximate search of a large collection")
    faiss_factory: str | None = option(None, "its kind (default: IVF with 4 sqrt(N) lists, SQ8)", when=_FAISS)


class LookupConfig(Config):
    """Search"""

    index_path: str = option(REQUIRED, "the index", also=("embedding_path",))
    top_k: int = option(10, "passages per query", minimum=1, also=("faiss_topk_retrievals",))
    faiss: bool = option(False, "search the index's FAISS part, which is faster and approximate")
    faiss_probes: int = option(32, "lists that it visits per query", minimum=1, maximum=1_000_000_000, when=_FAISS)


class QueryConfig(Config):
    """Queries (one of the first two)"""

    query: str | None = option(None, "text to search for")
    queries_path: str | None = option(None, "file with a query per line, or a table of questions")
    output_path: str | None = option(None, "JSON Lines file for the results (default: standard output)", writes="file")


class QuestionsConfig(LookupConfig):
    """Evaluation"""

    questions_path: str = option(REQUIRED, "question TAB list of answers", also=("qa_data_dev",))
    qa_data_test: str | None = option(None, refused="score one file at a time, as --questions_path")
    top_k: int = option(
        100, "passages per question; grows to the largest k", minimum=1, also=("faiss_topk_retrievals",)
    )
    faiss_match: str = option("string", "what an answer is", choices=("string", "regex"))
    bm25: bool = option(True, "also score BM25 and a hybrid, which reads every passage; --no_bm25 turns it off")
