"""build_index.py. Documents stream through, so memory holds little more than their ids."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import IndexConfig, PassageConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.collection import read_documents
from tencentpretrain.data.cutting import Cutter, Passage, whole_passage
from tencentpretrain.data.example import in_groups
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.retrieval.appending import Earlier, opened_to_append
from tencentpretrain.retrieval.approximate import build_faiss, new_faiss
from tencentpretrain.retrieval.index import Index, IndexWriter, path_key, searched_text
from tencentpretrain.retrieval.remembered import describe_build, fitting_towers, with_remembered
from tencentpretrain.retrieval.terms import Terms
from tencentpretrain.retrieval.towers import PASSAGE, Towers

logger = logging.getLogger(__name__)

_PASSAGES_AT_ONCE = 1024


def build_index(settings: Settings) -> None:
    """Cut documents into passages, and write them with their vectors and terms as an index."""
    config = settings.build(IndexConfig)
    if config.append and config.overwrite:
        raise InputError("--append and --overwrite contradict each other")
    if config.append and Path(config.index_path).exists():
        with opened_to_append(Path(config.index_path)) as index:
            settings = _settings_to_append(settings, index)
            _write_index(settings, _towers_to_append(settings, index), Earlier(index))
    else:
        _write_index(settings, Towers(settings), None)


def _settings_to_append(settings: Settings, index: Index) -> Settings:
    settings = with_remembered(settings, index)
    kept = {"faiss": index.has_faiss, "seq_length": index.about.get("seq_length")}
    kept["language"] = index.about.get("terms", {}).get("language", "auto")
    if settings.is_given("seq_length") and settings["seq_length"] != kept["seq_length"]:
        raise InputError(f"{index.path}: has seq_length {kept['seq_length']}, not {settings.describe('seq_length')}")
    return settings.replace(**{name: value for name, value in kept.items() if not settings.is_given(name)})


def _towers_to_append(settings: Settings, index: Index) -> Towers:
    towers = fitting_towers(settings, index)
    if index.about.get("passage_model", towers.passage_identity) != towers.passage_identity:
        raise InputError(f"{index.path}: its passages are from another tower than {towers.stored.name}'s")
    return towers


def _write_index(settings: Settings, towers: Towers, earlier: Earlier | None) -> None:
    config, reading, cutting = settings.build(IndexConfig), settings.build(ReadingConfig), settings.build(PassageConfig)
    path, tally = Path(config.index_path), Tally(reading.skip_bad_rows)
    cutter = Cutter(towers.stored.tokenizer, towers.stored.config.seq_length, towers.prefixes[PASSAGE], cutting.overlap)
    with write_atomically(path) as file, IndexWriter(path.parent) as writer:
        # All documents are read first, so that a bad one stops the command before the long work.
        for document in read_documents(config.evidence_path, reading, tally, settings.in_memory):
            passages = list(cutter.passages(document)) if cutting.cut_documents else [whole_passage(document)]
            if earlier:
                passages = earlier.supersede(document, passages)
            writer.add_document(passages, path_key(document))
        if earlier:
            earlier.add_the_rest(writer)
        terms = Terms.of_language(cutting.language, map(searched_text, writer))
        for passages in in_groups(tqdm(writer, unit="passage", disable=None, leave=False), _PASSAGES_AT_ONCE):
            vectors = _vectors(passages, towers, earlier, tally)
            if config.faiss and not len(writer.vectors):
                new_faiss(vectors.shape[1], len(writer), config.faiss_factory)  # Fails early.
            writer.vectors.write(vectors.numpy())
        if config.faiss:
            stored = np.frombuffer(writer.vectors.spooled(), "<f2").reshape(len(writer), -1)
            writer.faiss.write(build_faiss(stored, config.faiss_factory))
        writer.write(file, describe_build(settings, towers, path), terms)
    tally.log(" ".join(config.evidence_path))
    counts = f"{len(writer)} passages of {writer.documents_num} documents"
    logger.info("Wrote %s: %s, with terms for --language %s", path, counts, terms.language)


def _vectors(passages: list[Passage], towers: Towers, earlier: Earlier | None, tally: Tally) -> Tensor:
    if earlier is None:
        return towers.vectors([(passage.title, passage.text) for passage in passages], PASSAGE, tally)
    rows = list(map(earlier.row_of, passages))
    vectors = earlier.index.vectors_at(row or 0 for row in rows)
    if new := [at for at, row in enumerate(rows) if row is None]:
        vectors[torch.tensor(new)] = _vectors([passages[at] for at in new], towers, None, tally)
    return vectors
