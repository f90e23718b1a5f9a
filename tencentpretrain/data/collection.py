"""Read the documents of a collection: files of text, and the rows of tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.document_files import DocumentFile, document_files, is_markdown, whole_text
from tencentpretrain.data.opening import matching
from tencentpretrain.data.source import Records, source_at
from tencentpretrain.data.table import read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import TextFile


class Document(NamedTuple):
    """A document is a file, whose id is its path, or a row."""

    id: str
    title: str
    text: str
    is_markdown: bool = False
    real_path: str = ""
    """Tells a file however its path is spelled."""
    is_numbered: bool = False
    """Whether it is a row without an id, which got its number."""


def read_documents(
    paths: Sequence[str], reading: ReadingConfig, tally: Tally, in_memory: Mapping[str, Records] | None = None
) -> Iterator[Document]:
    """Stream the documents of files, folders and patterns. There must be one, and no id may repeat."""
    files = []
    for source in (source_at(path, in_memory or {}) for path in paths):
        if isinstance(source, Records):
            files.append(DocumentFile(source, has_rows=True))
        else:
            files += [file for root in matching(source) for file in document_files(root, reading)]
    seen: set[str] = set()
    for file in files:
        for place, document in _documents_of(file, reading, tally, is_alone=len(files) == 1):
            if not (document.text.strip() or document.title):
                tally.skip(f"{place}: the document is empty")
            elif not document.id or document.id in seen:
                tally.bad_row(f"{place}: the id {document.id!r} is {'used twice' if document.id else 'empty'}")
            else:
                seen.add(document.id)
                tally.read += 1
                yield document
    if not seen:
        raise InputError(f"{' '.join(paths)}: has no document")


def _documents_of(
    file: DocumentFile, reading: ReadingConfig, tally: Tally, is_alone: bool
) -> Iterator[tuple[str, Document]]:
    if isinstance(file.opened, TextFile) and not file.has_rows:
        path = file.opened.path
        name = os.fsencode(path).decode(errors="backslashreplace")
        with tally.guard():
            yield name, Document(name, "", whole_text(file.opened), is_markdown(path), str(path.resolve()))
        return
    for place, cells in read_table(file.opened, ["text"], ["id", "_id", "title"], tally, reading, ["text"]):
        own_id = cells.get("id", cells.get("_id"))
        if own_id is None and not is_alone:  # A number could be another table's id.
            own_id = place
        name = str(tally.read + 1) if own_id is None else own_id.strip()
        yield place, Document(name, cells.get("title", "").strip(), str(cells["text"]), is_numbered=own_id is None)
