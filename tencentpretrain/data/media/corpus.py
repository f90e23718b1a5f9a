"""Tables and folders of media files, as a corpus."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tencentpretrain.config.data import FolderConfig
from tencentpretrain.data.corpus import Corpus, Row
from tencentpretrain.data.media.listing import folder_rows, media_rows, split_folders
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.opening import Opened
from tencentpretrain.data.source import Records, RowSource
from tencentpretrain.data.table import TableRow
from tencentpretrain.errors import InputError


class MediaCorpus(Corpus):
    """Streams the rows of tables and of folders of images. A folder's validation images come last."""

    folders = FolderConfig()
    """How much of a folder is used."""

    def _rows(self) -> Iterator[Row]:
        if self._config.max_text_bytes:
            raise InputError(f"{self.name}: lists images or recordings, which --max_text_bytes cannot measure")
        held_out = []
        for source in self._sources:
            if isinstance(source, Records) or not Path(source).is_dir():
                yield from self._numbered(media_rows(source, self.format.columns, (), self.tally, self._reading))
                continue
            Columns(source, (), (), self._reading, self.tally).log_needless_flags()
            splits = split_folders(Path(source))
            rows = folder_rows(splits["train"], self.format.columns, self.folders)
            # A folder is sorted by class, and --split holds out neighbouring rows.
            yield from self._numbered(rows[at] for at in np.random.default_rng(0).permutation(len(rows)))
            if "valid" in splits:
                whole = dataclasses.replace(self.folders, data_per_class_fraction=1)
                own = folder_rows(splits["valid"], self.format.columns, whole)
                if unseen := {row.cells.get("label") for row in own} - {row.cells.get("label") for row in rows}:
                    raise InputError(f"{splits['valid']}: has the class {min(map(str, unseen))}, which train lacks")
                held_out += own
        if held_out:
            self.held_out_from = self._document + 1
            yield from self._numbered(held_out)

    def _open(self, source: RowSource) -> Sequence[Opened]:
        return [] if isinstance(source, str) and Path(source).is_dir() else super()._open(source)

    def _numbered(self, rows: Iterable[TableRow]) -> Iterator[Row]:
        for place, cells in rows:
            if empty := [name for name, cell in cells.items() if not cell.strip()]:
                self.tally.bad_row(f"{place}: the {empty[0]} is empty")
                continue
            self.tally.read += 1
            self._document += 1
            yield Row(cells, self._document, place)
