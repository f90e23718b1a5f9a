"""evaluate_retriever.py: how often an answer is among the first k passages, for the model, BM25 and both together."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import QuestionsConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import import_extra
from tencentpretrain.retrieval.answers import Question, matcher, read_questions
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.search import Searcher
from tencentpretrain.tokenizers.word_piece import IDEOGRAPHS

logger = logging.getLogger(__name__)

Ranking = list[int]
_ALWAYS_REPORTED = (1, 5, 20, 100)
_FUSION_OFFSET = 60  # Of reciprocal rank fusion (Cormack et al. 2009).
# Chinese has no spaces, so each character and each pair of them counts as a word.
_WORD = re.compile(rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]{{2,}}|\d")
_PAIR = re.compile(f"(?=([{IDEOGRAPHS}]{{2}}))")
_CHINESE_ADVICE = "String matching takes a run of Chinese as one word; --faiss_match regex finds answers inside it"


def evaluate_retriever(settings: Settings) -> None:
    """Print the top-k accuracies as a table, and then as one line of JSON."""
    config, reading = settings.build(QuestionsConfig), settings.build(ReadingConfig)
    tally = Tally(reading.skip_bad_rows)
    questions = read_questions(config.questions_path, reading, tally)
    searcher, texts = Searcher(settings), [question.text for question in questions]
    index, model = searcher.index, searcher.towers.stored.model
    cutoffs = sorted({*_ALWAYS_REPORTED, config.top_k, *model.config.retriever_report_topk_accuracies})
    rankings = {"model": [[row for row, _ in hits] for hits in searcher(texts, cutoffs[-1], tally)]}
    tally.log(config.questions_path)
    if config.faiss_match == "string" and any(_PAIR.search(answer) for one in questions for answer in one.answers):
        logger.warning(_CHINESE_ADVICE)
    if config.bm25:
        rankings["bm25"] = _rank_by_bm25(index, texts, cutoffs[-1])
        rankings["hybrid"] = list(map(_fuse, rankings["bm25"], rankings["model"]))
    scores = {name: _accuracies(index, questions, own, cutoffs, config.faiss_match) for name, own in rankings.items()}
    print(" " * 6, *(f"{f'top-{k}':>8}" for k in cutoffs))
    for name, own in scores.items():
        print(f"{name:6}", *(f"{accuracy:8.1f}" for accuracy in own.values()))
    print(json.dumps(scores.pop("model") | {"questions": len(questions)} | scores))


def _rank_by_bm25(index: Index, queries: Sequence[str], count: int) -> list[Ranking]:
    bm25s = import_extra("bm25s", "retrieval", "BM25")
    stop_words = set(bm25s.stopwords.STOPWORDS_EN)

    def words(text: str) -> list[str]:
        return [word for word in _WORD.findall(text.lower()) if word not in stop_words] + _PAIR.findall(text)

    passages = (index.passage(row) for row in range(len(index)))
    model = bm25s.BM25()
    model.index([words(f"{one.title} {one.text}") or [""] for one in passages], show_progress=False)
    found = model.retrieve([words(query) or [""] for query in queries], k=min(count, len(index)), show_progress=False)
    return [rows[scores > 0].tolist() for rows, scores in zip(*found, strict=True)]  # The others share no word.


def _fuse(*rankings: Ranking) -> Ranking:
    votes: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, row in enumerate(ranking, 1):
            votes[row] += 1 / (_FUSION_OFFSET + rank)
    return sorted(votes, key=lambda row: -votes[row])


def _accuracies(
    index: Index, questions: Sequence[Question], rankings: Sequence[Ranking], cutoffs: Sequence[int], kind: str
) -> dict[str, float]:
    first_hits = []
    for question, ranking in zip(questions, rankings, strict=True):
        holds_answer = matcher(question, kind)
        ranks = (rank for rank, row in enumerate(ranking[: cutoffs[-1]]) if holds_answer(index.passage(row).text))
        first_hits.append(next(ranks, cutoffs[-1]))
    return {f"top{k}_acc": 100 * sum(rank < k for rank in first_hits) / len(questions) for k in cutoffs}
