"""Class labels as users spell them, and their ids."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from tencentpretrain.errors import InputError
from tencentpretrain.files.json_text import read_object

_NUMBER = re.compile(r"[+-]?\d{1,30}([.,]\d{1,30})?")


class LabelSet:
    """`1`, `1.0` and `1,0` are one label. Numbers sort by value, so 0..K-1 keep their ids."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._ids = {_identity(name): number for number, name in enumerate(names)}

    @classmethod
    def of(cls, seen: Iterable[str]) -> "LabelSet":
        """Collect and sort the labels seen. The shortest spelling stands for each."""
        spellings = sorted({label.strip() for label in seen}, key=lambda name: (len(name), name), reverse=True)
        names = {_identity(name): name for name in spellings}
        return cls([names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key))])

    @classmethod
    def numbered(cls, count: int) -> "LabelSet":
        """Make the labels 0 to `count` - 1."""
        return cls([str(number) for number in range(count)])

    def __len__(self) -> int:
        return len(self.names)

    def find(self, label: str) -> int | None:
        """Return the label's id, or None if it is unknown."""
        return self._ids.get(_identity(label))

    def number(self, label: str) -> int:
        """Return the id of a label that must be known."""
        if (number := self.find(label)) is None:
            raise InputError(f"the label {label!r} is not among the training labels ({self})")
        return number

    def __str__(self) -> str:
        return ", ".join([*self.names[:10], "..."] if len(self) > 10 else self.names)


def _identity(label: str) -> Decimal | str:
    label = label.strip()
    return Decimal(label.replace(",", ".")) if _NUMBER.fullmatch(label) else label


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
