"""An account of what became of the rows of a file, so that none is lost without a word."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

_NAMED_SKIPS = 10
TOLERATED_SHARE = 0.01
_SUSPICIOUS_UNKNOWN_SHARE = 0.2


@dataclass
class Tally:
    """Counts rows and tokens, and decides whether a bad row ends the work."""

    skip_bad_rows: bool = False
    empty_rows: str | None = None
    """--empty_rows, where outputs must pair with the rows. Elsewhere a blank row is no row."""
    column_names: dict[str, str] = field(default_factory=dict)
    """What the source calls our columns. Readers look for these names first, and add those that they find."""
    keep_columns: Sequence[str] = ()
    kept: dict[int, list[Any]] = field(default_factory=dict)
    """The cells in those columns by the number of their row, until they are written."""
    read: int = 0
    changed: int = 0
    truncated: int = 0
    dropped: int = 0
    skipped: int = 0  # Those of the dropped rows that could not be read.
    tokens: int = 0
    unknown_tokens: int = 0
    unused_keys: dict[str, None] = field(default_factory=dict)

    def bad_row(self, message: str) -> None:
        """Stop at a row that cannot be read or, under --skip_bad_rows, count it."""
        if not self.skip_bad_rows:
            raise InputError(f"{message} (--skip_bad_rows skips such rows)")
        self.skip(message)

    @contextlib.contextmanager
    def guard(self, place: str = "") -> Iterator[None]:
        """Turn an InputError inside into a bad row."""
        try:
            yield
        except InputError as error:
            if isinstance(error.__cause__, ImportError):  # A missing extra is no fault of the row.
                raise
            self.bad_row(f"{place}: {error}" if place else str(error))

    def drop(self) -> None:
        """Count a row that holds nothing to use."""
        self.read += 1
        self.dropped += 1

    def skip(self, message: str) -> None:
        """Count a row that cannot be read, and name the first few in the log."""
        self.drop()
        self.skipped += 1
        if self.skipped <= _NAMED_SKIPS:
            logger.warning("%s; skipped%s", message, " (more are only counted)" if self.skipped == _NAMED_SKIPS else "")

    def keep(self, cells: Iterable[Any]) -> None:
        """Hold the cells in --keep_columns of the row that is counted next."""
        if self.keep_columns and (own := list(cells)):
            self.kept[self.read + 1] = own

    def note_unused(self, keys: Iterable[str]) -> None:
        """Remember the first few keys that nothing reads, for the log."""
        if len(self.unused_keys) < _NAMED_SKIPS:
            self.unused_keys |= dict.fromkeys(keys)

    def count_tokens(self, ids: list[int], unknown_id: int | None) -> None:
        """Count these tokens, and the unknown ones among them."""
        self.tokens += len(ids)
        if unknown_id is not None:
            self.unknown_tokens += ids.count(unknown_id)

    def log(self, source: object) -> None:
        """Log the counts, and warn of losses."""
        if self.unused_keys:
            logger.info("%s: keys not used: %s", source, ", ".join(self.unused_keys))
        share = self.unknown_tokens / max(1, self.tokens)
        counts = f"{self.read} rows read, {self.read - self.dropped} kept, {self.truncated} truncated"
        logger.info("%s: %s, %d dropped; %.2f%% unknown tokens", source, counts, self.dropped, 100 * share)
        self.warn_of_losses(source)

    def warn_of_losses(self, source: object) -> None:
        """Warn wherever more than 1% of the data was dropped, cut or changed."""
        for count, total, fate in (
            (self.dropped, self.read, "rows were dropped"),
            (self.truncated, self.read, "rows were cut at seq_length"),
            (self.changed, self.read, "rows had a broken character, read as U+FFFD"),
            (self.unknown_tokens, self.tokens, "tokens are not in the vocabulary"),
        ):
            if count > TOLERATED_SHARE * total:
                logger.warning("%s: %d of %d %s (%.1f%%)", source, count, total, fate, 100 * count / max(1, total))
        if self.unknown_tokens > _SUSPICIOUS_UNKNOWN_SHARE * self.tokens:
            logger.warning("%s: so many unknown tokens suggest the wrong vocabulary, tokenizer or encoding", source)
