"""Rows in memory: lists, pandas and polars frames, pyarrow tables and the datasets library's data sets."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tencentpretrain.data.arrow import batch_rows, class_names_in
from tencentpretrain.data.source import Records, name_in_memory
from tencentpretrain.errors import InputError

_ROW_KEYWORDS = ("corpus_path", "evidence_path", "train_path", "dev_path", "test_path", "train_data", "valid_data")
_KINDS = "a list of texts or of dicts, a pandas or polars DataFrame, or a datasets.Dataset or IterableDataset"
_FILE_NAME = re.compile(r"[!-~]{2,255}|.{1,255}\.[A-Za-z][A-Za-z\d]{0,7}")
_SLICE_ROWS = 1024


def split_off_rows(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Records]]:
    """Return the keywords with a name in place of any rows in memory, and those rows by their names."""
    typed, in_memory = dict(flags), {}
    for keyword in _ROW_KEYWORDS:
        given = flags.get(keyword)
        if given is None or isinstance(given, str | os.PathLike):
            continue
        if _are_paths(given):
            _check_paths(keyword, given)
            continue
        typed[keyword] = name = name_in_memory(keyword)
        in_memory[name] = frame_records(name, given) or _list_records(keyword, given)
    return typed, in_memory


def frame_records(name: str, given: Any) -> Records | None:
    """Return the rows of a frame or a data set, and None for anything else."""
    if _is_a(given, "pandas", "DataFrame"):
        return _PandasRecords(name, given, list(map(str, given.columns)))
    if _is_a(given, "polars", "DataFrame"):
        return _PolarsRecords(name, given, given.columns)
    if _is_a(given, "pyarrow", "Table"):
        return _ArrowRecords(name, given, given.column_names, class_names_in(given.schema))
    if _is_a(given, "datasets", "Dataset"):
        return _DatasetRecords(
            name, given.with_format(None), given.column_names, class_names_in(given.features.arrow_schema)
        )
    if _is_a(given, "datasets", "IterableDataset"):
        class_names = class_names_in(given.features.arrow_schema) if given.features else None
        return _StreamedRecords(name, given.with_format(None), class_names=class_names)
    if _is_a(given, "datasets", "DatasetDict") or _is_a(given, "datasets", "IterableDatasetDict"):
        raise InputError(f"{name}: holds the splits {', '.join(map(str, given))}; pass one of them")
    if _is_a(given, "polars", "LazyFrame"):
        raise InputError(f"{name}: is a LazyFrame; pass what its collect() returns")
    return None


class _ListRecords(Records):
    def _select(self, columns: list[str]) -> Iterator[Any]:
        return map(_plain, self.rows)


class _StreamedRecords(_ListRecords):
    def __reduce__(self) -> tuple[Any, ...]:
        """Spawned ranks get the rows themselves, since a stream need neither pickle nor repeat itself."""
        return _ListRecords, (self.name, [row for _, row in self.read()])


class _PandasRecords(Records):
    def _select(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        names = list(self.columns or ())
        for start in range(0, len(self.rows), _SLICE_ROWS):
            part = self.rows.iloc[start : start + _SLICE_ROWS, list(map(names.index, columns))].astype(object)
            for values in part.where(part.notna(), None).itertuples(index=False, name=None):
                yield dict(zip(columns, map(_plain, values), strict=True))


class _PolarsRecords(Records):
    def _select(self, columns: list[str]) -> Iterable[dict[str, Any]]:
        return self.rows[columns].iter_rows(named=True)


class _ArrowRecords(Records):
    def _select(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        return batch_rows(self.rows.select(columns))


class _DatasetRecords(Records):
    def _select(self, columns: list[str]) -> Iterator[dict[str, Any]]:
        batches = self.rows.select_columns(columns).with_format("arrow").iter(_SLICE_ROWS)
        return chain.from_iterable(map(batch_rows, batches))


def _is_a(given: Any, library: str, kind: str) -> bool:
    """Whoever made such an object has imported its library, so we need not."""
    return isinstance(given, getattr(sys.modules.get(library), kind, ()))


def _are_paths(given: Any) -> bool:
    """A list of strings is a list of files if at least half of them exist or are spelled as a file's name is."""
    if not isinstance(given, list | tuple) or not given:
        return False
    sample = given[:100]
    if not all(isinstance(item, str | os.PathLike) for item in sample):
        return False
    return 2 * sum(map(_is_path, sample)) >= len(sample)


def _is_path(item: str | os.PathLike[str]) -> bool:
    if not isinstance(item, str) or _FILE_NAME.fullmatch(item):
        return True
    return os.path.exists(item) or os.path.isdir(os.path.dirname(item))  # noqa: PTH110, PTH112, PTH120 (they never raise)


def _check_paths(keyword: str, given: Sequence[Any]) -> None:
    """Words, addresses and DNA are spelled as a file's name is, so a refusal says how to pass them."""
    if_texts = 'if these are texts, pass each as {"text": ...}'
    if keyword != "corpus_path":
        raise InputError(f"{keyword} takes one file, folder or pattern, not a list of files; {if_texts}")
    for name in given:
        if isinstance(name, str) and not (os.path.exists(name) or "*" in name):  # noqa: PTH110 (it never raises)
            raise InputError(f"{name}: no such file; {if_texts}")


def _list_records(keyword: str, given: Any) -> Records:
    if not isinstance(given, list | tuple):
        raise InputError(f"{keyword} must be a path, {_KINDS}; it is of type {type(given).__name__}")
    if not given:
        raise InputError(f"{keyword} is an empty list")
    return _ListRecords(name_in_memory(keyword), given)


def _plain(value: Any, depth: int = 8) -> Any:
    """Turn NumPy's values and paths into what JSON would hold."""
    if type(value) is str or not depth:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(part, depth - 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, depth - 1) for part in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return _plain(value.tolist(), depth - 1) if hasattr(value, "tolist") else value
