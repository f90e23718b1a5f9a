"""The files of a collection to search: which are texts, which are tables of documents, and which are neither."""

import logging
from pathlib import Path
from typing import NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.beir import corpus_file
from tencentpretrain.data.header import is_table
from tencentpretrain.data.opening import Opened, folder_files, is_card, listed, open_source
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import NotText, TextFile
from tencentpretrain.runtime.logs import quiet

logger = logging.getLogger(__name__)

_MARKDOWN = {".md", ".markdown", ".mdx"}
_PROSE = {*_MARKDOWN, ".txt", ".rst"}
_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".xlsx"}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst", ".lz4"}


class DocumentFile(NamedTuple):
    """A file is one document, unless it has rows."""

    opened: Opened
    has_rows: bool


def document_files(root: Path, reading: ReadingConfig) -> list[DocumentFile]:
    """Open a file, or those of a folder. What a folder holds besides texts and tables is skipped and listed."""
    if not root.is_dir():
        file = open_source(root, reading)
        return [DocumentFile(file, _seems_to_have_rows(file, reading))]
    if corpus := corpus_file(root):
        logger.info("%s: has BEIR's layout, so only %s holds its documents", root, corpus.name)
        return [DocumentFile(open_source(corpus, reading), has_rows=True)]
    files, skipped = dict[Path, DocumentFile](), []
    for path in folder_files(root, skips_cards=False):
        try:
            file = open_source(path, reading)
            files[path] = DocumentFile(file, not _is_a_note(file, reading) and _seems_to_have_rows(file, reading))
        except InputError as error:
            if _suffix(path) in _PROSE | _TABLES and not isinstance(error, NotText):
                raise
            skipped.append(path)
    data = {path: file for path, file in files.items() if not is_card(path)}
    if any(not file.has_rows for file in data.values()):  # Among texts, a table may be about anything.
        for path in [path for path, file in files.items() if file.has_rows and not _has_texts(file.opened, reading)]:
            if isinstance(files[path].opened, TextFile):
                logger.warning(
                    "%s: is no table with a text column, or has a bad first row, so it is read as one document", path
                )
                files[path] = files[path]._replace(has_rows=False)
            else:
                skipped.append(path)
                del files[path]
    elif data and len(data) < len(files):
        logger.info("%s: skipped as cards or licences: %s", root, listed([*filter(is_card, files)], root))
        files = data
    if skipped:
        logger.warning("%s: skipped as they are not text: %s", root, listed(skipped, root))
    return list(files.values())


def is_markdown(path: Path) -> bool:
    """Tell by the file's name."""
    return _suffix(path) in _MARKDOWN


def whole_text(file: TextFile) -> str:
    """Return the text as Python reads it, with LF for every line end. Offsets count its characters."""
    return file.verbatim().replace("\r\n", "\n").replace("\r", "\n")


def _is_a_note(file: Opened, reading: ReadingConfig) -> bool:
    """In a folder, a text whose first line is the word Text is no table of one column."""
    if not isinstance(file, TextFile) or _suffix(file.path) not in _PROSE or reading.text_column:
        return False
    return file.head.partition("\n")[0].strip().lower() == "text"


def _seems_to_have_rows(file: Opened, reading: ReadingConfig) -> bool:
    if not isinstance(file, TextFile) or _suffix(file.path) in _TABLES:
        return True
    if is_markdown(file.path):
        return False
    if file.head.lstrip().startswith(("{", "[")) or reading.text_column or file.head.lower().startswith("text\n"):
        return _has_texts(file, reading)
    first_line = file.head.partition("\n")[0]
    return is_table(file, "text") or ("\t" in first_line and _has_texts(file, reading))


def _has_texts(file: Opened, reading: ReadingConfig) -> bool:
    try:
        with quiet():
            return any(read_table(file, ["text"], [], Tally(), reading, ["text"]))
    except InputError:
        return False


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
