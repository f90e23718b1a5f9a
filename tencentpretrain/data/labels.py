"""Class labels as users spell them, and their ids."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_object

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?\d{1,30}([.,]\d{1,30})?")
_WHOLE_NUMBER = re.compile(r"[+-]?(?!0\d)\d{1,30}(\.0{1,30}|,00?)?")
_LEADING_ZERO = re.compile(r"[+-]?0\d")


class LabelSet:
    """Numbers the labels. `1`, `1.0` and `1,0` are one; codes such as `0117` and `117`, or `3.1` and `3.10`, are two.

    With `by_value`, any spelling of a number finds it, as suits labels that are only ids.
    """

    def __init__(self, names: Sequence[str], by_value: bool = False) -> None:
        self.names, self._by_value = list(names), by_value
        self._has_codes = any(_NUMBER.fullmatch(name) and not _WHOLE_NUMBER.fullmatch(name) for name in names)
        self._ids = {self._identity(name): number for number, name in enumerate(names)}
        self._spelled_ids = {name: number for number, name in enumerate(names)}

    @classmethod
    def of(cls, seen: Iterable[str]) -> "LabelSet":
        """Collect the labels seen, each in its shortest spelling. Numbers sort by value, so 0..K-1 keep their ids."""
        spellings = cls(sorted({label.strip() for label in seen}, key=lambda name: (len(name), name), reverse=True))
        return cls(sorted((spellings.names[number] for number in spellings._ids.values()), key=_sort_key))

    @classmethod
    def numbered(cls, count: int) -> "LabelSet":
        """Make the labels 0 to `count` - 1."""
        return cls([str(number) for number in range(count)], by_value=True)

    def __len__(self) -> int:
        return len(self.names)

    def find(self, label: str) -> int | None:
        """Return the label's id, or None if it is unknown."""
        if (label := label.strip()) in self._spelled_ids:
            return self._spelled_ids[label]
        if label.lower() in ("true", "false"):  # JSON, pandas and Excel each spell these in their own way.
            return next((number for number, name in enumerate(self.names) if name.lower() == label.lower()), None)
        return self._ids.get(self._identity(label))

    def number(self, label: str) -> int:
        """Return the id of a label that must be known."""
        if (number := self.find(label)) is None:
            raise InputError(f"the label {label!r} is not among the training labels ({self})")
        return number

    def accept_spellings(self, path: object, seen: Iterable[str]) -> None:
        """Let each unknown number in `seen` stand for the only label of its value, with a warning.

        Earlier releases trained 0117 and 117 as one class, and such a model must still be scored on its own table.
        """
        by_value = defaultdict[Decimal | None, list[int]](list)
        for number, name in enumerate(self.names):
            if (value := _value(name)) is not None:
                by_value[value].append(number)
        unknown = {label: _value(label) for label in map(str.strip, seen) if self.find(label) is None}
        accepted = {name: by_value[value][0] for name, value in unknown.items() if len(by_value.get(value, ())) == 1}
        self._spelled_ids |= accepted
        if accepted:
            name, number = next(iter(accepted.items()))
            more = f" ({len(accepted)} such labels in all)" if len(accepted) > 1 else ""
            logger.warning("%s: the model has no label %r, so it counts as %r%s", path, name, self.names[number], more)

    def covers(self, other: "LabelSet") -> bool:
        """Tell whether every label of `other` is known here."""
        return all(self.find(name) is not None for name in other.names)

    def placed_in(self, frame: "LabelSet") -> "LabelSet | None":
        """Return `frame` with these labels' spellings, or None unless each has a place of its own there."""
        spellings = {frame.find(name): name for name in self.names}
        if None in spellings or len(spellings) < len(self):
            return None
        return LabelSet([spellings.get(number, name) for number, name in enumerate(frame.names)], frame._by_value)

    def __str__(self) -> str:
        return ", ".join([*self.names[:10], "..."] if len(self) > 10 else self.names)

    def _identity(self, label: str) -> Decimal | str:
        label = label.strip()
        if (value := _value(label)) is None:
            return label
        if self._by_value:
            return value
        # Whole numbers that passed through floats end in .0. Among codes, 250.00 is another one than 250.0.
        if _WHOLE_NUMBER.fullmatch(label) and not (self._has_codes and value.as_tuple().exponent not in (0, -1)):
            return value
        return label if _LEADING_ZERO.match(label) else str(value)


def _value(label: str) -> Decimal | None:
    return Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def _sort_key(label: str) -> tuple[bool, Decimal, str]:
    value = _value(label)
    return value is None, value or Decimal(), label


def collect_labels(path: object, seen: Iterable[str]) -> LabelSet:
    """Return the labels that the file `path` uses, and warn where a number has several spellings."""
    spellings = dict.fromkeys(label.strip() for label in seen)
    labels = LabelSet.of(spellings)
    merged = [(name, same) for name in spellings if (same := labels.names[labels.number(name)]) != name]
    numbers = [name for name in labels.names if _value(name) is not None]
    apart = [(one, other) for one, other in pairwise(numbers) if _value(one) == _value(other)]
    for pairs, outcome in ((merged, "and so one class"), (apart, "but as codes they are two classes")):
        if pairs:
            more = f" ({len(pairs)} such pairs in all)" if len(pairs) > 1 else ""
            logger.warning("%s: the labels %r and %r are the same number, %s%s", path, *pairs[0], outcome, more)
    return labels


def read_label_ids(path: str) -> list[str]:
    """Read the names in a JSON object from name to id, in the order of their ids."""
    ids = read_object(path)
    if not ids or any(type(number) is not int for number in ids.values()) or {*ids.values()} != {*range(len(ids))}:
        raise InputError(f"{path}: must map each label to a different id, counting from 0")
    return sorted(ids, key=ids.__getitem__)


def parse_number(cell: str) -> float:
    """Read a number with a decimal point or comma, if it fits a float32."""
    with contextlib.suppress(ValueError):
        if abs(number := float(cell.replace(",", ".").replace("\u2212", "-"))) < 3e38:
            return number
    raise InputError(f"{cell[:40]!r} is not a number")
