"""Which of a source's columns holds the text, the second text and the label.

A reader asks for columns by our names. A flag decides first, then the name that the model or an earlier table had.
A source that has our names is read by them. In any other, each column needs exactly one obvious candidate.
"""

import functools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError

logger = logging.getLogger(__name__)

_SYNONYMS = {"wav_path": "path", "query": "question", "answer": "answers"}
_TEXTS = ("text", "text_a", "content", "sentence")
_OBVIOUS = {
    "text": _TEXTS,
    "question": _TEXTS,
    "context": _TEXTS,
    "text_a": (*_TEXTS, "sentence1", "text1", "question1", "premise"),
    "text_b": ("sentence2", "text2", "question2", "hypothesis"),
    "label": ("labels", "category"),
    "source": ("src",),
    "target": ("tgt",),
}
_OTHERWISE = {"question": ("anchor",), "context": ("passage", "positive", "document")}
"""These are obvious only where nothing else is."""
_NAMED_BY = {
    "text_column": ("text", "text_a", "source", "question", "instruction", "content"),
    "text_b_column": ("text_b", "target", "context", "input", "title", "candidates"),
    "label_column": ("label", "answers", "output"),
}
_SHOWN_NAMES = 20


@functools.lru_cache  # Every record of JSON Lines repeats its keys.
def normalize_name(name: str) -> str:
    """Spell a column's name as the readers know it, whatever its case, spacing or usual synonym."""
    name = re.sub(r"[\s-]+", "_", str(name).strip().strip("\ufeff").lower())
    return _SYNONYMS.get(name, name)


class Columns:
    """Finds the wanted columns among those of one source, and tells `tally` what they are called there."""

    def __init__(
        self, source: object, required: Sequence[str], optional: Sequence[str], reading: ReadingConfig, tally: Tally
    ) -> None:
        self.source, self.wanted, self._tally = source, [*required, *optional], tally
        self._given = {flag: name for flag in _NAMED_BY if (name := getattr(reading, flag)) is not None}
        self._flags: dict[str, str] = {}
        for flag, columns in _NAMED_BY.items():
            if own := [column for column in self.wanted if column in columns]:
                self._flags[own[0]] = flag
        self.named = {column: self._given[flag] for column, flag in self._flags.items() if flag in self._given}
        """What the flags call the columns."""
        self.required = [column for column in self.wanted if column in required or column in self.named]
        self.kept: list[str] = []
        """The source's names for --keep_columns, once it is settled."""
        self._is_settled = False
        self._latest: tuple[tuple[str, ...] | None, dict[str, str]] = (None, {})

    def candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Return, for each wanted column that is there, the names that may stand for it."""
        found = {column: _spelled(names, name) for column, name in self.named.items()}
        for column in self.wanted:
            earlier = self._tally.column_names.get(column)
            if column not in found and earlier and (own := _spelled(_free(names, found), earlier)):
                found[column] = own
        rest = [column for column in self.wanted if column not in found]
        ours = {column: _spelled(_free(names, found), column) for column in rest}
        sought = self.required or [column for column in self.wanted[:1] if column in _OBVIOUS]
        if self._is_settled or all(ours.get(column, True) for column in sought):
            found |= ours
        else:
            for column in sorted(rest, key=lambda column: bool(ours[column])):
                obvious = {*_OBVIOUS.get(column, ())} - {*self.wanted} | {column}
                found[column] = [name for name in _free(names, found) if normalize_name(name) in obvious]
                if not found[column]:
                    others = _OTHERWISE.get(column, ())
                    found[column] = [name for name in _free(names, found) if normalize_name(name) in others]
        return {column: found[column] for column in self.wanted if found[column]}

    def choose(self, names: Sequence[str], place: object) -> dict[str, str]:
        """Return the source's name for each wanted column that it has, or refuse two candidates for one."""
        found = self.candidates(names)
        for column, own in found.items():
            if len(set(map(normalize_name, own))) > 1:
                advice = f"; choose with --{self._flags[column]}" if column in self._flags else ""
                raise InputError(f"{place}: {' and '.join(own)} could each be the {column}; {_listing(names)}{advice}")
        return {column: own[0] for column, own in found.items()}

    def lack(self, chosen: Mapping[str, str], names: Iterable[str], word: str = "column") -> str | None:
        """Say what a source with these `names` lacks, or return None if it has all that is needed."""
        missing = [column for column in self.required if column not in chosen]
        if chosen and not missing:
            return None
        spelled = (" and " if missing else " or ").join(
            repr(self.named.get(one, one)) for one in missing or self.wanted
        )
        flags = [f"--{self._flags[one]}" for one in missing or self.wanted if one in self._flags]
        advice = f"; name yours with {' and '.join(flags)}" if flags else ""
        return f"lacks the {word} {spelled}; {_listing(names)}{advice}"

    def of_header(self, names: Sequence[str], place: object) -> dict[str, str]:
        """Choose among the columns of a source whose rows all have the same, and log those that nothing reads."""
        chosen = self.choose(names, place)
        if lack := self.lack(chosen, names):
            raise InputError(f"{place}: {lack}")
        for column, name in chosen.items():
            is_exact = name == self.named.get(column) and names.count(name) == 1
            if not is_exact and sum(normalize_name(other) == normalize_name(name) for other in names) > 1:
                raise InputError(f"{place}: the column {normalize_name(name)} appears twice")
        self._settle(chosen, names, place)
        if unused := [name for name in names if name.strip() and name not in (*chosen.values(), *self.kept)]:
            logger.info("%s: columns not used: %s", self.source, ", ".join(map(normalize_name, unused)))
        return chosen

    def of_record(self, record: Mapping[str, Any], place: str) -> dict[str, str]:
        """Choose among a record's keys. The first record that has all that is needed ends the guessing."""
        if (keys := tuple(record)) != self._latest[0]:
            self._latest = keys, (chosen := self.choose(keys, place))
            if not self._is_settled and not self.lack(chosen, keys):
                self._settle(chosen, keys, place)
            self._tally.note_unused(str(key) for key in keys if key not in (*chosen.values(), *self.kept))
        return self._latest[1]

    def log_needless_flags(self) -> None:
        """Say which flags name a column that is not read from this source."""
        for flag in self._given:
            if flag not in self._flags.values():
                logger.info("--%s is needless: no such column is read from %s", flag, self.source)

    def _settle(self, chosen: Mapping[str, str], names: Sequence[str], place: object) -> None:
        self._is_settled = True
        self._tally.column_names.update(chosen)
        for name in self._tally.keep_columns:
            if not (own := _spelled(names, name)):
                raise InputError(f"{place}: lacks the column {name!r} of --keep_columns; {_listing(names)}")
            self.kept.append(own[0])
        self.log_needless_flags()
        for column, name in chosen.items():
            if normalize_name(name) != column:
                logger.info("%s: reading the column %s as the %s", self.source, name, column)


def _spelled(names: Sequence[str], wanted: str) -> list[str]:
    """Return the name as it is given or, failing that, in any other case or spacing."""
    return [wanted] if wanted in names else [name for name in names if normalize_name(name) == normalize_name(wanted)]


def _free(names: Sequence[str], found: Mapping[str, list[str]]) -> list[str]:
    return [name for name in names if not any(name in taken for taken in found.values())]


def _listing(names: Iterable[str]) -> str:
    shown = [str(name).strip()[:30] for name in names]
    return f"it has: {', '.join(shown[:_SHOWN_NAMES])}{', ...' if len(shown) > _SHOWN_NAMES else ''}"
