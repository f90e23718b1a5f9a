"""evaluate_retriever.py: scores of the model, BM25 and both together, by judgements or by answers."""

import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import QuestionsConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.retrieval import judged
from tencentpretrain.retrieval.answers import Question, matcher, read_questions
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.ranking import Ranking
from tencentpretrain.retrieval.searcher import Searcher
from tencentpretrain.tokenizers.word_piece import IDEOGRAPHS

logger = logging.getLogger(__name__)

Scores = dict[str, dict[str, float]]
"""By the name of the ranking, then of the measure."""

_ALWAYS_REPORTED = (1, 5, 20, 100)
_ROW_NAMES = {"dense": "model", "bm25": "bm25", "hybrid": "hybrid"}
_CHINESE = re.compile(f"[{IDEOGRAPHS}]{{2}}")
_CHINESE_ADVICE = "String matching takes a run of Chinese as one word; --faiss_match regex finds answers inside it"


def evaluate_retriever(settings: Settings) -> None:
    """Print the scores as a table, and then as one line of JSON."""
    config = settings.build(QuestionsConfig)
    if config.mode != "dense" and not config.bm25:
        raise InputError(f"--mode {config.mode} and --no_bm25 contradict each other")
    if not (config.run_path or config.reranker_path):
        settings.mark_needless(["mode"], "it chooses the ranking for --run_path or --reranker_path")
    if files := judged.find_files(config):
        settings.mark_needless(["faiss_match"], "judgements say what is right")
        settings.mark_needless(["per_document"], "judgements are always of documents")
        scores, count = _score_by_judgements(settings, files)
    elif config.run_path:
        raise InputError("--run_path needs queries with ids, and their --qrels_path")
    else:
        scores, count = _score_by_answers(settings)
    digits = 4 if files else 1
    print(" " * 8, *(f"{re.sub(r'top(.+)_acc', _dashed, name):>10}" for name in scores["model"]))
    for name, own in scores.items():
        print(f"{name:8}", *(f"{value:10.{digits}f}" for value in own.values()))
    print(json.dumps(scores.pop("model") | {"questions": count} | scores))


def _dashed(measure: re.Match[str]) -> str:
    return f"top-{measure[1]}"


def _rankings(
    searcher: Searcher, queries: Sequence[str], config: QuestionsConfig, tally: Tally
) -> Iterator[tuple[str, list[Ranking]]]:
    for mode in _ROW_NAMES if config.bm25 else ["dense"]:
        plain = dataclasses.replace(config, mode=mode, reranker_path=None)
        yield _ROW_NAMES[mode], list(searcher(queries, plain, tally if mode == "dense" else Tally()))
    if config.reranker_path:
        yield "reranked", list(searcher(queries, config, Tally()))


def _score_by_judgements(settings: Settings, files: judged.Files) -> tuple[Scores, int]:
    config, reading = settings.build(QuestionsConfig), settings.build(ReadingConfig)
    config = dataclasses.replace(config, top_k=max(config.top_k, judged.DEEPEST_CUTOFF), per_document=True)
    searcher, tally = Searcher(settings), Tally(reading.skip_bad_rows)
    test_set = judged.TestSet(files, searcher.index, reading, tally)
    rankings = dict(_rankings(searcher, list(test_set.queries.values()), config, tally))
    tally.log(files.queries)
    if config.run_path:
        written = "reranked" if config.reranker_path else _ROW_NAMES[config.mode]
        test_set.write_run(config.run_path, rankings[written], written)
    return {name: test_set.score(own) for name, own in rankings.items()}, len(test_set.queries)


def _score_by_answers(settings: Settings) -> tuple[Scores, int]:
    config, reading = settings.build(QuestionsConfig), settings.build(ReadingConfig)
    tally = Tally(reading.skip_bad_rows)
    questions = read_questions(config.questions_path, reading, tally)
    searcher = Searcher(settings)
    of_the_model = searcher.towers.stored.model.config.retriever_report_topk_accuracies
    cutoffs = sorted({*_ALWAYS_REPORTED, config.top_k, *of_the_model})
    config = dataclasses.replace(config, top_k=cutoffs[-1])
    rankings: Mapping[str, list[Ranking]] = dict(_rankings(searcher, [one.text for one in questions], config, tally))
    tally.log(config.questions_path)
    if config.faiss_match == "string" and any(_CHINESE.search(answer) for one in questions for answer in one.answers):
        logger.warning(_CHINESE_ADVICE)
    index, kind = searcher.index, config.faiss_match
    return {name: _accuracies(index, questions, own, cutoffs, kind) for name, own in rankings.items()}, len(questions)


def _accuracies(
    index: Index, questions: Sequence[Question], rankings: Sequence[Ranking], cutoffs: Sequence[int], kind: str
) -> dict[str, float]:
    first_hits = []
    for question, ranking in zip(questions, rankings, strict=True):
        holds_answer = matcher(question, kind)
        ranks = (rank for rank, (row, _) in enumerate(ranking) if holds_answer(index.passage(row).text))
        first_hits.append(next(ranks, cutoffs[-1]))
    return {f"top{k}_acc": 100 * sum(rank < k for rank in first_hits) / len(questions) for k in cutoffs}
