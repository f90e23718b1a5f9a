"""build_index.py. Passages stream through, so memory holds little more than their ids."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.retrieval import IndexConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.retrieval.approximate import build_faiss, new_faiss
from tencentpretrain.retrieval.index import IndexWriter, Passage
from tencentpretrain.retrieval.towers import PASSAGE, Towers

logger = logging.getLogger(__name__)


def build_index(settings: Settings) -> None:
    """Encode a table of passages, and write them with their vectors as an index."""
    config, reading = settings.build(IndexConfig), settings.build(ReadingConfig)
    path, tally = Path(config.index_path), Tally(reading.skip_bad_rows)
    towers = Towers(settings)
    with write_atomically(path) as file, IndexWriter(path.parent) as writer:
        # The whole table is read first, so that a bad row stops the command before the long work.
        for passage in _passages(config.evidence_path, reading, tally):
            writer.add_passage(passage)
        if not len(writer):
            raise InputError(f"{config.evidence_path}: has no passage")
        texts = ((passage.title, passage.text) for passage in tqdm(writer, unit="passage", disable=None, leave=False))
        for vectors in towers.encode(texts, PASSAGE, tally):
            if config.faiss and not len(writer.vectors):
                new_faiss(vectors.shape[1], len(writer), config.faiss_factory)  # Fails early.
            writer.vectors.write(vectors.numpy())
        if config.faiss:
            stored = np.frombuffer(writer.vectors.spooled(), "<f2").reshape(len(writer), -1)
            writer.faiss.write(build_faiss(stored, config.faiss_factory))
        name, seq_length = towers.stored.name, towers.stored.config.seq_length
        writer.write(file, {"query_model": towers.identity, "model_path": name, "seq_length": seq_length})
    tally.log(config.evidence_path)
    logger.info("Wrote %s: %d passages", path, len(writer))


def _passages(path: str, reading: ReadingConfig, tally: Tally) -> Iterator[Passage]:
    seen: set[str] = set()
    for place, cells in read_table(path, ["text"], ["id", "title"], tally, reading, ["text"]):
        passage_id = cells.get("id", str(tally.read + 1))
        passage = Passage(passage_id.strip(), cells.get("title", "").strip(), cells["text"].strip())
        if not (passage.text or passage.title):
            tally.bad_row(f"{place}: the passage is empty")
        elif not passage.id or passage.id in seen:
            tally.bad_row(f"{place}: the id {passage.id!r} is {'used twice' if passage.id else 'empty'}")
        else:
            seen.add(passage.id)
            tally.read += 1
            yield passage
