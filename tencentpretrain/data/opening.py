"""Open a source of rows by its format, and list the files of a folder or a pattern."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tencentpretrain.config.data import EncodingConfig
from tencentpretrain.data.arrow import open_columnar
from tencentpretrain.data.source import Records, RowSource
from tencentpretrain.errors import InputError
from tencentpretrain.files.compression import first_bytes
from tencentpretrain.files.text import TextFile, check_file
from tencentpretrain.files.workbook import Workbook, is_workbook

logger = logging.getLogger(__name__)

Opened = TextFile | Workbook | Records

_NAMED_FILES = 10
_NOTICES = "readme|licen[cs]e|copying|copyright|notice|citation|authors|changelog|datasheet|data(set)?_?card"
_CARD = re.compile(
    rf"(?i:(readme|licen[cs]e)(\.txt)?|({_NOTICES})(([-_.].*)?\.(md|rst|pdf|cff|bib)))"
    rf"|({_NOTICES.upper()})([-_.][-A-Z\d_.]+)?(\.txt)?"
    r"|dataset_(infos?|dict)\.json|dataset-metadata\.json|_SUCCESS|_(common_)?metadata"
)
_PROSE_SUFFIXES = (".md", ".rst")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(ing)?|val(id|idation)?|dev|eval|test(ing)?|unsupervised)(?![a-z])")


def open_source(source: RowSource | Path | Opened, reading: EncodingConfig) -> Opened:
    """Open a file as Parquet, Arrow, a workbook or else text. What is open already stays as it is."""
    if not isinstance(source, str | Path):
        return source
    path = check_file(source)
    with path.open("rb") as file:
        head = first_bytes(file)
    if (columnar := open_columnar(path, head)) is not None:
        return columnar
    return Workbook(path) if is_workbook(path) else reading.open(path)


def open_shards(source: RowSource | Opened, reading: EncodingConfig) -> Iterator[Opened]:
    """Open in turn the files of one table, which may be a folder or a pattern."""
    if not isinstance(source, str):
        yield source
        return
    for root in matching(source):
        paths = folder_files(root, skips_cards=True) if root.is_dir() else [root]
        if mixed := mixed_splits(root, paths):
            raise InputError(mixed)
        yield from (open_source(path, reading) for path in paths)


def matching(name: str) -> list[Path]:
    """List what a name with a * matches. Any other name, or one that matches nothing, stands for itself."""
    if "*" not in name or Path(name).exists():
        return [Path(name)]
    found = glob.glob("*".join(map(glob.escape, name.split("*"))))  # noqa: PTH207 (it may be absolute)
    return sorted(map(Path, found or [name]), key=_natural_order)


def mixed_splits(root: Path, paths: Sequence[Path]) -> str | None:
    """Say how to choose, if the names of a folder's files show them to be of several splits."""
    patterns = {}
    for path in paths:
        if split := _SPLIT.search(name := str(path.relative_to(root))):
            patterns[split[0].lower()] = f"{root / name[: split.end()]}*"
    if len(patterns) < 2:
        return None
    example = patterns.get("train", min(patterns.values()))
    return f"{root}: holds the splits {', '.join(patterns)}; name one, as '{example}' with the quotes"


def folder_files(root: Path, skips_cards: bool) -> list[Path]:
    """List a folder's files in their natural order, and log those that are hidden or only describe the data."""
    files, hidden = [], []
    for path in root.rglob("*"):
        *folders, name = path.relative_to(root).parts
        if any(map(_is_hidden, folders)):
            continue
        if _is_hidden(name):
            hidden.append(path)
        elif not path.is_dir():
            files.append(path)
    # Among nothing but Markdown, a README is one more text.
    holds_data = any(not is_card(path) and path.suffix.lower() not in _PROSE_SUFFIXES for path in files)
    cards = set(filter(is_card, files)) if skips_cards and holds_data else set()
    if skipped := sorted([*cards, *hidden]):
        logger.info("%s: skipped as cards, licences or hidden files: %s", root, listed(skipped, root))
    if not files:
        raise InputError(f"{root}: the folder holds no files")
    return sorted((path for path in files if path not in cards), key=_natural_order)


def listed(paths: Sequence[Path], root: Path) -> str:
    """Name the first few of a folder's files."""
    names = ", ".join(str(path.relative_to(root)) for path in paths[:_NAMED_FILES])
    return f"{names} and {len(paths) - _NAMED_FILES} more" if len(paths) > _NAMED_FILES else names


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "__pycache__")  # Excel's locks begin with ~$.


def is_card(path: Path) -> bool:
    """Tell by its name whether a file describes a data set, as a README does."""
    if path.name == "state.json":  # As the datasets library saves one.
        return path.with_name("dataset_info.json").exists()
    return bool(_CARD.fullmatch(path.name))


def _natural_order(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path  # part-2 comes before part-10.
