"""Declare the settings of indexing and search."""

from tencentpretrain.config.budget import LEAST_SECONDS, parse_budget
from tencentpretrain.config.options import MAX_SEED, REQUIRED, SET, Config, option
from tencentpretrain.config.run import ModelRunConfig
from tencentpretrain.config.tools import LoadConfig, ResultConfig
from tencentpretrain.errors import InputError

MODES = ("dense", "bm25", "hybrid")
_FAISS = {"faiss": True}


class TowerConfig(LoadConfig):
    """Model"""

    load_model_path: str | None = option(None, "checkpoint, Hugging Face folder or hf:NAME; an index remembers its own")
    batch_size: int = option(128, "most texts per batch", minimum=1, maximum=10_000_000, also=("indexer_batch_size",))
    seq_length: int = option(
        256, "most tokens in a text; checkpoints carry theirs", minimum=5, also=("retriever_seq_length",)
    )


class PrefixConfig(Config):
    """Model"""

    query_prefix: str | None = option(None, "text before each query (default: the model's own)")
    passage_prefix: str | None = option(None, "and before each passage")


class IndexConfig(ResultConfig):
    """Indexing"""

    index_path: str = option(REQUIRED, "index to write", also=("embedding_path",), writes="result")
    evidence_path: tuple[str, ...] = option(
        REQUIRED,
        "documents: text and Markdown files, tables with text and perhaps id and title, or folders of either",
        also=("corpus_path", "evidence_data_path"),
    )
    append: bool = option(False, "add to the index, and replace the documents that have changed")
    faiss: bool = option(False, "also store a FAISS index, for approximate search of a large collection")
    faiss_factory: str | None = option(None, "its kind (default: IVF with 4 sqrt(N) lists, SQ8)", when=_FAISS)


class LanguageConfig(Config):
    """Passages"""

    language: str = option("auto", "of BM25's stemmer and stop words, such as english or german; or none")


class PassageConfig(LanguageConfig):
    """Passages"""

    cut_documents: bool = option(
        True, "make passages that fit --seq_length; with --no_cut_documents the model reads only each opening"
    )
    overlap: float = option(
        0.15, "share of a passage that repeats the one before", minimum=0, maximum=0.5, when={"cut_documents": True}
    )


class AdaptConfig(LanguageConfig, ResultConfig, ModelRunConfig):
    """Adapting"""

    pretrained_model_path: str = option(REQUIRED, "checkpoint, Hugging Face folder or hf:NAME")
    corpus_path: tuple[str, ...] = option(REQUIRED, "documents, as for build_index", also=("evidence_path",))
    budget: str = option(REQUIRED, "wall time, such as 90s, 15m or 2h")
    output_model_path: str = option(REQUIRED, "checkpoint to write; its export is OUT.hf", writes="result")
    start_weight: float | None = option(
        None,
        "share of the starting weights in the result; 1 trains nothing (default: 0.5 for a retriever, else 0)",
        minimum=0,
        maximum=1,
    )
    learning_rate: float = option(5e-5, "peak rate", minimum=0)
    dropout: float = option(0.0, "its rate in this training", minimum=0, maximum=0.99)
    batch_size: int = option(64, "pairs per step", minimum=2, maximum=10_000_000)
    seq_length: int = option(256, "most tokens in a passage; checkpoints carry theirs", minimum=5)
    seed: int = option(7, "seed of the queries and of their order", minimum=0, maximum=MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seconds < LEAST_SECONDS:
            raise InputError(f"--budget {self.budget}: must be a time of at least {LEAST_SECONDS}s")

    @property
    def seconds(self) -> float:
        """The budget."""
        return parse_budget(self.budget).seconds or 0


class LookupConfig(Config):
    """Search"""

    index_path: str = option(REQUIRED, "the index", also=("embedding_path",))
    mode: str = option("dense", "rank by the model's vectors, by words, or by both", choices=MODES)
    top_k: int = option(10, "hits per query", minimum=1, also=("faiss_topk_retrievals",))
    per_document: bool = option(False, "give only the best passage of each document")
    bm25_weight: float = option(0.5, "BM25's share of a hybrid score", minimum=0, maximum=1, when={"mode": "hybrid"})
    reranker_path: str | None = option(None, "cross-encoder that reorders the best hits")
    rerank_top: int = option(30, "how many of them", minimum=1, when={"reranker_path": SET})
    faiss: bool = option(False, "search the index's FAISS part, which is faster and approximate")
    faiss_probes: int = option(32, "lists that it visits per query", minimum=1, maximum=1_000_000_000, when=_FAISS)


class QueryConfig(Config):
    """Queries (one of the first two)"""

    query: str | None = option(None, "text to search for")
    queries_path: str | None = option(None, "file with a query per line, or a table of questions")
    output_path: str | None = option(None, "JSON Lines file for the results (default: standard output)", writes="file")


class QuestionsConfig(LookupConfig):
    """Evaluation"""

    questions_path: str = option(
        REQUIRED,
        "BEIR's folder, queries with ids, or question TAB list of answers",
        also=("queries_path", "qa_data_dev"),
    )
    qrels_path: str | None = option(None, "judgements of those queries (default: qrels/test.tsv in BEIR's folder)")
    run_path: str | None = option(None, "write the ranking there, as a TREC run", writes="file")
    mode: str = option("dense", "the ranking that is written or reranked", choices=MODES)
    qa_data_test: str | None = option(None, refused="score one file at a time, as --questions_path")
    top_k: int = option(100, "hits per question; grows to the largest k", minimum=1, also=("faiss_topk_retrievals",))
    faiss_match: str = option("string", "what an answer is", choices=("string", "regex"))
    bm25: bool = option(True, "also score BM25 and the hybrid; --no_bm25 turns it off")
    bm25_weight: float = option(0.5, "BM25's share of a hybrid score", minimum=0, maximum=1, when={"bm25": True})
