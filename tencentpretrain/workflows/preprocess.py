"""From a corpus to a dataset file, in one streaming pass.

Worker processes only tokenize. Examples are cut here, in corpus order, so the file does not depend on their number.
"""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import cast

from tencentpretrain.config import DataConfig
from tencentpretrain.config.data import CorpusConfig, FolderConfig, PreprocessConfig, ReadingConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.corpus import Corpus, Row
from tencentpretrain.data.documents import Documents, HashedDocuments
from tencentpretrain.data.media.corpus import MediaCorpus
from tencentpretrain.data.store import Dataset, DatasetAbout, DatasetWriter
from tencentpretrain.data.tally import TOLERATED_SHARE, Tally
from tencentpretrain.data.workers import map_corpus
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import write_atomically
from tencentpretrain.loading.tokenizer import Stored
from tencentpretrain.objectives import DatasetBuilder, str2objective
from tencentpretrain.objectives.base import Line
from tencentpretrain.objectives.media import MediaDataset
from tencentpretrain.workflows.recipe import choose_recipe, describe_tokenizers

logger = logging.getLogger(__name__)

# Blank lines rarer than this are strays, not the ends of documents.
_LINES_PER_DOCUMENT = 1000
_LEAST_MARKED_DOCUMENTS = 3

Encoded = dict[str, list[int]] | str
"""A row's ids by column, or why it has none."""


def preprocess(settings: Settings) -> None:
    """Write the dataset that the settings describe."""
    config, data = settings.build(PreprocessConfig), settings.build(DataConfig)
    corpus_config = settings.build(CorpusConfig)
    builder, corpus = open_corpus(settings, corpus_config, data, config)
    if not builder.draws_at_random:
        settings.mark_needless(["seed", "dup_factor"], "masks and pairs are drawn anew in every epoch of training")
    if not builder.format.has_titles:
        settings.mark_needless(["titles"], "only ict has titles")
    settings.log_needless()
    write_dataset(builder, corpus, Path(config.dataset_path))


def image_folder_dataset(settings: Settings, folder: str) -> Dataset:
    """List a folder of images as a dataset, as Megatron trains straight from one. No image is decoded."""
    data = settings.build(DataConfig)
    if str2objective[data.data_processor].dataset.has_text:
        raise InputError(f"{folder}: is a folder, which only vit and beit train from; preprocess.py makes a dataset")
    builder, corpus = open_corpus(settings, CorpusConfig(corpus_path=(folder,)), data, PreprocessConfig())
    cast(MediaDataset, builder).checks_files = False
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(builder, corpus, Path(scratch, "dataset"))
        dataset = Dataset(Path(scratch, "dataset"))
    dataset.path = Path(folder)
    return dataset


def open_corpus(
    settings: Settings,
    corpus: CorpusConfig,
    data: DataConfig,
    config: PreprocessConfig,
    stored: Sequence[Stored] = (),
) -> tuple[DatasetBuilder, Corpus]:
    """Return the objective's builder, and the corpus that it reads."""
    builder_class, reading = str2objective[data.data_processor].dataset, settings.build(ReadingConfig)
    builder = builder_class(choose_recipe(settings, data, builder_class, stored), config, Tally(reading.skip_bad_rows))
    if not (builder.format.has_media and any(Path(name).is_dir() for name in corpus.corpus_path)):
        settings.mark_needless(options_of(FolderConfig), "the corpus is no folder of images")
    if not builder.format.has_media:
        return builder, Corpus(corpus, reading, builder.format, builder.tally, settings.in_memory)
    media = MediaCorpus(corpus, reading, builder.format, builder.tally, settings.in_memory)
    media.folders = settings.build(FolderConfig)
    return builder, media


def write_dataset(builder: DatasetBuilder, corpus: Corpus, path: Path) -> None:
    """Stream the corpus's rows through the builder into a dataset file, and log what became of them."""
    blocks = map_corpus(corpus, functools.partial(_encode_block, builder), builder.preprocessing.processes_num)
    with write_atomically(path) as file, DatasetWriter(path.parent) as writer, contextlib.closing(blocks):
        documents, held_out = _write_examples(builder, _lines(builder, blocks), corpus, writer)
        if isinstance(documents, HashedDocuments):
            held_out = _drop_repeats(documents, held_out, corpus.name)
        _check_yield(builder, corpus, writer, len(documents))
        used = ("data_processor", "seq_length", *builder.settings)
        about: DatasetAbout = {"settings": {name: getattr(builder.config, name) for name in used}}
        about.update(describe_tokenizers(builder.recipe))
        if builder.format.has_media:
            about |= {"directory": str(Path.cwd()), "held_out_documents": held_out}
        if builder.labels:
            about["labels"] = list(builder.labels)
        writer.write(file, documents.offsets, about)
    builder.tally.log(corpus.name)
    if corpus.is_cut:
        logger.warning("%s: has more text than --max_text_bytes, and the rest is left out", corpus.name)
    counts = f"{len(writer.tokens)} tokens in {len(documents)} documents"
    if builder.format.has_media:
        counts = f"{writer.examples_num} examples"
    if held_out:
        counts += f", {held_out} of them for validation"
    logger.info("Wrote %s: %s, %d bytes", path, counts, path.stat().st_size)


def _encode_block(builder: DatasetBuilder, rows: list[Row]) -> list[Encoded]:
    encoded: list[Encoded] = []
    for row in rows:
        try:
            encoded.append(builder.encode(row.cells))
        except InputError as error:
            if not row.place or isinstance(error.__cause__, ImportError):
                raise
            encoded.append(f"{row.place}: {error}")
    return encoded


def _lines(builder: DatasetBuilder, blocks: Iterable[tuple[list[Row], list[Encoded]]]) -> Iterator[tuple[int, Line]]:
    """Yield each line that has any token, with the number of its document."""
    unknown_id = functools.cache(lambda column: builder.tokenizer_of(column).find_special("unk"))
    for rows, encoded in blocks:
        for row, ids in zip(rows, encoded, strict=True):
            if isinstance(ids, str):
                builder.tally.read -= 1  # It is counted again.
                builder.tally.bad_row(ids)
                continue
            for column in ids.keys() - {"path", "duration"}:
                builder.tally.count_tokens(ids[column], unknown_id(column))
            if any(ids.values()):
                yield row.document, Line(row.cells, ids)
            else:
                builder.tally.dropped += 1


def _write_examples(
    builder: DatasetBuilder, lines: Iterator[tuple[int, Line]], corpus: Corpus, writer: DatasetWriter
) -> tuple[Documents, int]:
    """Write the examples, and return the documents, and how many the corpus holds out.

    Where a corpus marks no documents, each line is one; that shows only at its end.
    """
    kind = HashedDocuments if builder.preprocessing.deduplicate else Documents
    by_blank_line, by_line, held_out = kind(writer), kind(writer), 0
    for number, numbered in groupby(lines, itemgetter(0)):
        held_out += corpus.held_out_from is not None and number >= corpus.held_out_from
        document = by_blank_line.watch(line for _, line in numbered)
        for unit in [document] if builder.format.has_documents else ([line] for line in document):
            for example in builder.examples(by_line.watch(unit)):
                writer.add_example(example)
            by_line.end()
        by_blank_line.end()
    least = max(_LEAST_MARKED_DOCUMENTS, len(by_line.offsets) // _LINES_PER_DOCUMENT)
    return (by_blank_line if corpus.has_separators and len(by_blank_line) >= least else by_line), held_out


def _drop_repeats(documents: HashedDocuments, held_out: int, corpus_name: str) -> int:
    """Return how many of the `held_out` last documents are left."""
    is_kept = documents.drop_repeats()
    total, dropped = len(is_kept), len(is_kept) - len(documents)
    level = logging.WARNING if dropped > TOLERATED_SHARE * total else logging.INFO
    logger.log(level, "%s: %d of %d documents were dropped as duplicates", corpus_name, dropped, total)
    return int(is_kept[total - held_out :].sum())


def _check_yield(builder: DatasetBuilder, corpus: Corpus, writer: DatasetWriter, documents_num: int) -> None:
    tally, config = builder.tally, builder.config
    expected = f"the {config.data_processor} processor expects {builder.format.description}"
    if not writer.examples_num:
        hint = f" ({tally.dropped} rows were dropped; is seq_length too small?)"
        cause = hint if tally.dropped > tally.skipped else ""
        raise InputError(f"{corpus.name}: yields no example{cause}; {expected}")
    if documents_num < builder.least_documents:
        raise InputError(f"{corpus.name}: is one single document; {expected}")
    if 2 * tally.skipped > tally.read and not tally.skip_bad_rows:
        raise InputError(f"{corpus.name}: most lines have the wrong number of columns; {expected}")
    if builder.format.has_documents and not builder.format.has_titles and 2 * documents_num > tally.read:
        logger.warning("%s: most documents have a single line; %s", corpus.name, expected)
