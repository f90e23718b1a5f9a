"""Stream the rows of a Parquet or Arrow file."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tencentpretrain.data.source import ClassNames, Records
from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.text import MAX_LINE_CHARACTERS

_PARQUET, _ARROW = re.compile(rb"PAR1\x15"), re.compile(rb"(?s)ARROW1\x00|\xff\xff\xff\xff..\x00\x00")
_BATCH_ROWS, _BATCH_BYTES = 1024, 1 << 20
_LARGEST_ROW = 4 * MAX_LINE_CHARACTERS  # In bytes.


def open_columnar(path: Path, head: bytes) -> Records | None:
    """Open a file that its name or its first bytes show to be Parquet or Arrow, and return None for any other."""
    if _ARROW.match(head):
        return ArrowFile(path)
    if _PARQUET.match(head) or path.suffix.lower() == ".parquet":
        return ParquetFile(path)
    return ArrowFile(path) if path.suffix.lower() in (".arrow", ".feather") else None


def batch_rows(batch: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a pyarrow batch or table as dicts, converting only a few at a time."""
    step = _rows_per_batch(batch.get_total_buffer_size() / max(1, len(batch)))
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()


def class_names_in(schema: Any) -> ClassNames:
    """Return the names of the ClassLabel columns, which the datasets library notes in a pyarrow schema."""
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            return {column: names for column, feature in features.items() if (names := _names_of(feature))}
    return {}


def _names_of(feature: Any) -> list[str]:
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            return names
        case {"feature": item} | [item]:  # A list, as of a text's tags.
            return _names_of(item)
    return []


class _ColumnarFile(Records):
    kind: str

    def __init__(self, path: Path) -> None:
        self.path, self.size, self._rows_read = path, path.stat().st_size, 0
        import_extra("pyarrow", "tables", f"{path}: reading {self.kind}")
        with self._plain_errors():
            schema = self._schema()
            super().__init__(str(path), None, schema.names, class_names_in(schema))

    def _schema(self) -> Any:
        raise NotImplementedError

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        raise NotImplementedError

    def _select(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        self._rows_read = 0
        with self._plain_errors():
            for batch in self._batches(columns):
                batch.validate(full=True)  # A damaged offset would otherwise crash the process.
                yield from batch_rows(batch)
                self._rows_read += len(batch)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            place = f"{self.path}:{self._rows_read + 1}"
            raise InputError(f"{place}: cannot be read as {self.kind}; is it cut short or damaged? {cause}") from error


class ParquetFile(_ColumnarFile):
    """Reads a page at a time, so that memory does not grow with a row group."""

    kind = "Parquet"

    def _open(self) -> Any:
        from pyarrow import parquet

        return parquet.ParquetFile(
            self.path, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )

    def _schema(self) -> Any:
        with self._open() as file:
            return file.schema_arrow

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        with self._open() as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                row_bytes = group.total_byte_size / max(1, group.num_rows)
                if row_bytes > _LARGEST_ROW:
                    place = f"{self.path}:{self._rows_read + 1}"
                    raise InputError(f"{place}: rows are over the limit of {MAX_LINE_CHARACTERS:,} characters")
                for batch in file.iter_batches(_rows_per_batch(row_bytes), [number], columns, use_threads=False):
                    self.bytes_read = self.size * (self._rows_read + len(batch)) // max(1, file.metadata.num_rows)
                    yield batch


class ArrowFile(_ColumnarFile):
    """Reads Arrow's file format, which is Feather's, or its stream format, which the datasets library saves."""

    kind = "Arrow"

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        import pyarrow

        with self.path.open("rb") as self._file:
            if self._file.peek(6).startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(self._file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(self._file)
                yield reader.schema, reader

    def _schema(self) -> Any:
        with self._open() as (schema, _):
            return schema

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        with self._open() as (_, batches):
            for batch in batches:
                self.bytes_read = self._file.tell()
                yield batch.select(columns)


def _rows_per_batch(row_bytes: float) -> int:
    return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES / max(1, row_bytes))))
