"""Add to an index: which of its documents stay, and which of its vectors serve again."""

import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tencentpretrain.data.collection import Document
from tencentpretrain.data.cutting import Passage
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import try_lock
from tencentpretrain.retrieval.index import NUMBERED_ROW, ROW, Index, IndexWriter, path_key

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def opened_to_append(path: Path) -> Iterator[Index]:
    """Hold the index, since of two commands that append at once, one would undo the other's work."""
    with ledger.own_files():
        index = Index(str(path))
    ledger.unguard(path)  # Its successor has all of it.
    with path.open("rb") as file:
        if not try_lock(file) or not index.is_at(path):
            raise InputError(f"{path}: another command is appending to it; try again when that has ended")
        yield index


class Earlier:
    """An index that is being replaced. A new document takes the place of the one with its id, or from its file."""

    def __init__(self, index: Index) -> None:
        self.index, self._ids, self._paths = index, index.document_ids(), index.document_paths()
        self._by_id = {name: number for number, name in enumerate(self._ids)}
        self._by_path = {key: number for number, key in enumerate(self._paths) if key not in (ROW, NUMBERED_ROW)}
        self._rows = {_content(index.passage(row)): row for row in range(len(index))}
        self._last_number = max((int(name) for name in self._ids if name.isdecimal() and len(name) < 20), default=0)
        self._superseded: set[int] = set()
        self._fates = Counter[str]()
        self._namesakes: list[str] = []

    def row_of(self, passage: Passage) -> int | None:
        """Return the row that has this passage's vector already, if there is one."""
        return self._rows.get(_content(passage))

    def supersede(self, document: Document, passages: list[Passage]) -> list[Passage]:
        """Note what the document replaces, and return its passages with the id that they are to have."""
        name = document.id
        if document.is_numbered:  # Its number in this table says nothing, so only its text can show that it is there.
            number = self._with_the_text_of(passages)
            self._last_number += number is None
            name = str(self._last_number) if number is None else self._ids[number]
            numbers = {number}
        else:
            number = self._by_path.get(path_key(document))
            self._check_namesake(document, passages)
            numbers = {number, self._by_id.get(name)}
        replaced = [number for number in numbers if number is not None]
        self._superseded.update(replaced)
        if not replaced:
            self._fates["new"] += 1
        else:
            self._fates["unchanged" if self._holds(replaced[0], passages) else "replaced"] += 1
        return [passage._replace(id=name) for passage in passages]

    def add_the_rest(self, writer: IndexWriter) -> None:
        """Copy the documents that nothing has replaced."""
        for number, path in enumerate(self._paths):
            if number not in self._superseded:
                writer.add_document(self._passages_of(number), path)
        if self._namesakes:
            message = "%d files replace documents that have their ids but came from other files, such as %s"
            logger.warning(
                f"{message}; to keep both, name them from one folder", len(self._namesakes), self._namesakes[0]
            )
        counts = ", ".join(f"{self._fates[fate]} {fate}" for fate in ("new", "replaced", "unchanged"))
        logger.info("Of the given documents: %s; %d others stay", counts, len(self._ids) - len(self._superseded))

    def _check_namesake(self, document: Document, passages: list[Passage]) -> None:
        """Neither a row's number nor a relative path was chosen as an id, so an equal one may be chance."""
        number = self._by_id.get(document.id)
        if number is None or self._holds(number, passages):
            return
        if document.real_path and self._paths[number] != path_key(document):
            self._namesakes.append(document.id)
        elif self._paths[number] == NUMBERED_ROW:
            raise InputError(f"{self.index.path}: a row without an id has the number {document.id}; give all rows ids")

    def _with_the_text_of(self, passages: list[Passage]) -> int | None:
        if (row := self.row_of(passages[0])) is None:
            return None
        number = int(self.index.document_ends.searchsorted(row, "right")) - 1
        is_free = number not in self._superseded and self._paths[number] in (ROW, NUMBERED_ROW)
        return number if is_free and self._holds(number, passages) else None

    def _holds(self, number: int, passages: list[Passage]) -> bool:
        return list(map(_content, self._passages_of(number))) == list(map(_content, passages))

    def _passages_of(self, number: int) -> Iterable[Passage]:
        return map(self.index.passage, range(*self.index.document_ends[number : number + 2]))


def _content(passage: Passage) -> bytes:
    return hashlib.blake2b(f"{passage.title}\0{passage.text}".encode(), digest_size=12).digest()
