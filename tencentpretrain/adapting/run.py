"""adapt_retriever.py: tune on pseudo-queries, average with the start, fit a last layer, check, and export."""

import dataclasses
import heapq
import json
import logging
import random
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tencentpretrain.adapting.check import FEWEST_PASSAGES, Check
from tencentpretrain.adapting.lexical_map import bm25_weights, fit_map
from tencentpretrain.adapting.pseudo_queries import Pieces, some_queries
from tencentpretrain.adapting.tuning import Tuning
from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.checkpoint.huggingface.fitting import export_fault
from tencentpretrain.checkpoint.keys import distinct_tensors, stored_tensors
from tencentpretrain.checkpoint.weights import write_checkpoint
from tencentpretrain.config import ModelConfig, groups
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.options import merged_options
from tencentpretrain.config.retrieval import AdaptConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.collection import read_documents
from tencentpretrain.data.cutting import Cutter
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output, discard, scratch_folder
from tencentpretrain.loading.prefixes import sentence_with_prefixes
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.retrieval.terms import Terms
from tencentpretrain.retrieval.towers import PASSAGE, QUERY, Towers
from tencentpretrain.tools.convert import convert_to_huggingface

logger = logging.getLogger(__name__)

_MOST_PASSAGES = 200_000
_CUTTING_SHARE, _CHECK_SHARE, _PASSAGES_SHARE, _QUERIES_SHARE = 0.05, 0.04, 0.25, 0.12  # Of the budget.
_CLOSING_SECONDS = 5
_TEMPERATURE = 0.05


def adapt_retriever(settings: Settings, started: float) -> None:
    """Write the adapted model and its export, and print the self-check as a line of JSON."""
    config = settings.build(AdaptConfig)
    output, rng = Path(config.output_model_path), random.Random(config.seed)
    export = Path(f"{output}.hf")
    check_output(export / "config.json", create=False)
    if not config.overwrite:
        ledger.guard([output, *export.rglob("*")], ledger.aside_of(output))
    import_extra("transformers", "transformers", "the export")
    flags, start_weight = _model_flags(settings, config)
    towers = Towers(Settings(groups.RETRIEVER, flags | {"load_model_path": config.pretrained_model_path}))
    if fault := export_fault(towers.stored.model.config):
        logger.warning("%s will not be written, since the model cannot be exported: %s", export, fault)
    passages = _read_passages(settings, towers, rng)
    terms = Terms.of_language(config.language, (one.title_and_text[1] for one in passages))
    check = Check(towers, passages, rng, time.monotonic() + _CHECK_SHARE * config.seconds)
    logger.info("The starting model finds %d held-out queries with an nDCG@10 of %.4f", len(check), check.start_score)
    mapped = passages[: max(len(check), int(_PASSAGES_SHARE * config.seconds / check.seconds_per_passage))]
    asked = some_queries(mapped, max(len(check), int(_QUERIES_SHARE * config.seconds / check.seconds_per_query)), rng)
    closing_seconds = len(mapped) * check.seconds_per_passage + (len(asked) + len(check)) * check.seconds_per_query
    closing_seconds += _CLOSING_SECONDS
    start = {
        name: tensor.detach().to("cpu", copy=True) for name, tensor in distinct_tensors(towers.stored.model).items()
    }
    if start_weight < 1:
        _tune(config, towers, passages, check, started + config.seconds - closing_seconds, start_weight)

    logger.info("Fitting the last layer on %d passages and %d of their sentences", len(mapped), len(asked))
    vectors = towers.vectors([one.title_and_text for one in mapped], PASSAGE, Tally())
    queries = towers.vectors([("", text) for _, text in asked], QUERY, Tally())
    weights = bm25_weights([" ".join(one.parts) for one in mapped], terms)
    matrix = fit_map(vectors, weights, queries, [row for row, _ in asked])
    score = check.score(*(_mapped(own, matrix, towers) for own in (check.query_vectors(towers), vectors)))
    if improved := score > check.start_score:
        logger.info("The adapted model finds them with %.4f", score)
    else:
        logger.warning(
            "The model did not improve (%.4f against %.4f), so %s is the starting one", score, check.start_score, output
        )
        _move_towards(towers, start, 1.0)
    _write(output, towers, matrix if improved else None)
    logger.info("Wrote %s", output)
    if fault:
        for path in [path for path in export.rglob("*") if path.is_file() and not ledger.is_input(path)]:
            discard(path)  # An earlier model's export would pass for this one's.
    else:
        with ledger.own_files():
            convert_to_huggingface(Settings(groups.EXPORT, {"input_model_path": output, "output_model_path": export}))
    print(json.dumps({"queries": len(check), "before": check.start_score, "after": score, "improved": improved}))


def _model_flags(settings: Settings, config: AdaptConfig) -> tuple[dict[str, Any], float]:
    """Return the flags that make the model a retriever, and the weight of its start in the average."""
    known = merged_options(groups.RETRIEVER).keys() - {"batch_size", "dropout", *merged_options((ReadingConfig,))}
    typed = {name: settings[name] for name in known if settings.is_typed(name)}
    if settings["use_lora"]:
        raise InputError("--use_lora: adapting trains all weights, since it averages them with the starting ones")
    source = ModelSource.trained(settings, "pretrained_model_path")
    source.check_sentence_vectors()
    sentence, flags = source.about.get("sentence"), dict[str, Any]()
    if source.described.encoder != "dual":
        flags["tie_weights"] = True
        if not sentence and not settings.is_given("pooling"):
            flags["pooling"] = "mean"
        if not sentence or sentence.get("similarity", "cosine") == "cosine":
            flags["retriever_temperature"] = _TEMPERATURE
    is_retriever = bool(sentence) or source.described.encoder == "dual"
    usual_weight = 0.5 if is_retriever else 0.0  # Only a retriever has something to forget.
    if config.start_weight == 1:
        settings.mark_needless(["learning_rate", "batch_size", "dropout"], "with --start_weight 1 nothing is trained")
    settings.mark_used(known)  # The towers say which of these are needless.
    settings.log_needless()
    return flags | typed, usual_weight if config.start_weight is None else config.start_weight


def _read_passages(settings: Settings, towers: Towers, rng: random.Random) -> list[Pieces]:
    """Return passages in a random order: all, or a sample of a corpus that is too large for the budget."""
    config, reading = settings.build(AdaptConfig), settings.build(ReadingConfig)
    tally, name = Tally(reading.skip_bad_rows), " ".join(config.corpus_path)
    documents = read_documents(config.corpus_path, reading, tally, settings.in_memory)
    sample = heapq.nsmallest(_MOST_PASSAGES, documents, key=lambda _: rng.random())
    tally.log(name)
    cutter = Cutter(towers.stored.tokenizer, towers.stored.config.seq_length, towers.prefixes[PASSAGE], overlap=0)
    passages, deadline = [], time.monotonic() + _CUTTING_SHARE * config.seconds
    for pieces in (Pieces.of(passage) for document in sample for passage in cutter.passages(document)):
        if pieces.makes_pairs:
            passages.append(pieces)
        if len(passages) >= _MOST_PASSAGES or (len(passages) >= 100 * FEWEST_PASSAGES and time.monotonic() > deadline):
            logger.info("The corpus is larger than this budget can use, so a random sample of it serves")
            break
    if len(passages) < FEWEST_PASSAGES:
        raise InputError(
            f"{name}: has {len(passages)} passages of eight words or more; adapting needs {FEWEST_PASSAGES}"
        )
    rng.shuffle(passages)
    return passages


def _tune(
    config: AdaptConfig, towers: Towers, passages: list[Pieces], check: Check, deadline: float, start_weight: float
) -> None:
    """Training starts from a copy of the towers, in which any adapter is folded in and any flag has acted."""
    with scratch_folder(Path(config.output_model_path), "adapt") as folder:
        with ledger.own_files():
            _write(start := folder / "start", towers, None)
        flags = {name: getattr(config, name) for name in ("batch_size", "learning_rate", "seed", "precision")}
        flags |= {"pretrained_model_path": start, "dropout": config.dropout}
        tuning = Tuning(flags, passages, random.Random(config.seed), folder)
        if path := tuning.run_until(deadline, check.seconds_per_query):
            with ledger.own_files():
                _move_towards(towers, dict(read_checkpoint(path).tensors), 1 - start_weight)


@torch.no_grad()
def _move_towards(towers: Towers, tensors: dict[str, Tensor], share: float) -> None:
    for name, weight in distinct_tensors(towers.stored.model).items():
        weight.lerp_(tensors[name].to(weight), share)


def _mapped(vectors: Tensor, matrix: Tensor, towers: Towers) -> Tensor:
    return F.normalize(vectors @ matrix) if towers.stored.model.config.retriever_temperature else vectors @ matrix


def _write(path: Path, towers: Towers, matrix: Tensor | None) -> None:
    stored, config = towers.stored, towers.stored.model.config
    on_host = {tensor: tensor.detach().cpu() for tensor in distinct_tensors(stored.model).values()}
    tensors = {name: on_host[tensor] for name, tensor in stored_tensors(stored.model).items()}
    if matrix is not None:
        config = _with_map(config, tensors, matrix)
    about = stored.source.inherited(config) | CheckpointAbout(config=config.to_dict(), task="retriever")
    about |= {"tokenizer": stored.tokenizer.to_dict(), "settings": {"seq_length": stored.config.seq_length}}
    if sentence := sentence_with_prefixes(stored.source):
        about["sentence"] = sentence
    write_checkpoint(path, tensors, about)


def _with_map(config: ModelConfig, tensors: dict[str, Tensor], matrix: Tensor) -> ModelConfig:
    """The map becomes the model's projection, or part of it."""
    for layer in ("target.ict.query_projection", "target.ict.context_projection"):
        tensors[f"{layer}.weight"] = matrix @ tensors.get(f"{layer}.weight", torch.eye(len(matrix)))
        tensors[f"{layer}.bias"] = matrix @ tensors.get(f"{layer}.bias", torch.zeros(len(matrix)))
    return dataclasses.replace(config, biencoder_projection_dim=len(matrix))
