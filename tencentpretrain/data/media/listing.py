"""Which media files a table or a folder names."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tencentpretrain.config.data import FolderConfig, ReadingConfig
from tencentpretrain.data.example import Item
from tencentpretrain.data.naming import Columns
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger

logger = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")
_HELD_OUT_FOLDERS = ("val", "valid", "validation")


def media_rows(
    source: RowSource, required: Sequence[str], optional: Sequence[str], tally: Tally, reading: ReadingConfig
) -> Iterator[TableRow]:
    """Yield the rows of a table, each `path` as it can be opened, or of a folder with a subfolder per label."""
    if isinstance(source, str) and Path(source).is_dir():
        if "label" in required and len(splits := split_folders(Path(source))) > 1:
            raise InputError(f"{source}: holds splits, not classes; name {' or '.join(map(str, splits.values()))}")
        Columns(source, (), (), reading, tally).log_needless_flags()
        for place, cells in folder_rows(Path(source), required, FolderConfig()):
            label, *rest = Path(cells["path"]).relative_to(source).parts
            yield TableRow(place, cells | ({"label": label} if rest and "label" in optional else {}))
        return
    folders = [Path(), Path(source).parent] if isinstance(source, str) else [Path()]
    # Without a header, the path comes last; prediction may be given the table that training had.
    leading = optional[:1] or ["other"]
    for place, cells in read_table(source, required, optional, tally, reading, headless=True, leading=leading):
        yield TableRow(place, cells | {"path": locate(cells["path"].strip(), folders)})


def locate(name: str, folders: Sequence[Path]) -> str:
    """Return the file in the first of `folders` that has it. A table made on Windows has backslashes."""
    candidates = [folder / spelled for spelled in dict.fromkeys([name, name.replace("\\", "/")]) for folder in folders]
    found = next((str(path) for path in candidates if os.path.isfile(path)), name)  # noqa: PTH113 (it never raises)
    ledger.note(found, "input", remember=False)  # Here, where --skip_bad_rows cannot pass over the refusal.
    return found


def split_folders(root: Path) -> dict[str, Path]:
    """Return Megatron's train/ and val/, or else the folder itself. Beside other names, `train` is a class."""
    folders = {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir() and path.name[0] not in "._"}
    held_out = [folders[name] for name in _HELD_OUT_FOLDERS if name in folders]
    if "train" not in folders or not (held_out or folders.keys() <= {"train", "test"}):
        return {"train": root}
    splits = {"train": folders["train"], "valid": held_out[0]} if held_out else {"train": folders["train"]}
    if others := [path.name for path in folders.values() if path not in splits.values()]:
        logger.info("%s: folders not used: %s", root, ", ".join(others))
    return splits


def folder_rows(folder: Path, columns: Sequence[str], config: FolderConfig) -> list[TableRow]:
    """List a row per image, sorted by class, from the share of the classes and images that `config` asks for."""
    if "text" in columns:
        raise InputError(f"{folder}: is a folder, which has no captions or transcripts; name a table of text and path")
    files = list(_visible_files(folder))
    images = sorted(path for path in files if path.suffix.lower() in _IMAGE_SUFFIXES)
    if not images:
        raise InputError(f"{folder}: holds no image")
    if len(images) < len(files):
        logger.info("%s: %d files that are no images are passed over", folder, len(files) - len(images))
    classes: dict[str, list[Path]] = {}
    for path in images:
        ledger.note(path, "input", remember=False)
        label, *rest = path.relative_to(folder).parts
        if "label" in columns and not rest:
            raise InputError(f"{path}: lies in no class's folder; expected {folder}/<class>/<image>")
        classes.setdefault(label if rest else "", []).append(path)
    return [
        TableRow(str(folder), {"path": str(path)} | ({"label": label} if "label" in columns else {}))
        for label in _share(list(classes), config.classes_fraction)
        for path in _share(classes[label], config.data_per_class_fraction)
    ]


def _share(items: list[Item], fraction: float) -> list[Item]:
    return items[: max(1, int(len(items) * fraction))]


def _visible_files(folder: Path) -> Iterator[Path]:
    """Walk the folder through its links, since class folders are often links."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if is_new and not name.startswith("."))
