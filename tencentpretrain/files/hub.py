"""Find a Hugging Face model: a folder, or `hf:NAME` on the hub. Only data files are fetched, never code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files.json_text import read_object

SMALL_FILES = ("*.json", "*.model", "vocab.txt", "merges.txt", "chat_template.jinja")
_NOT_TORCH = ("onnx/*", "openvino/*", "coreml/*")


def is_huggingface(path: str | Path) -> bool:
    if str(path).startswith("hf:"):
        return True
    config = Path(path, "config.json")
    marks = ("modules.json", "tokenizer.json", "tokenizer_config.json")
    return any(Path(path, name).is_file() for name in marks) or (
        config.is_file() and "model_type" in read_object(config)
    )


def fetch(name: str | Path, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """The model's folder, with at least those of its files that match."""
    bare = str(name).removeprefix("hf:")
    if Path(bare).is_dir():
        return Path(bare)
    hub = import_extra("huggingface_hub", "transformers", str(name))
    try:
        return Path(
            hub.snapshot_download(
                bare, allow_patterns=list(patterns), ignore_patterns=list(_NOT_TORCH), tqdm_class=_terminal_bar()
            )
        )
    except Exception as error:  # It raises whatever the network, the name or the disk give it.
        cause = next(filter(None, str(error).splitlines()), type(error).__name__)[:200]
        raise InputError(f"{name}: is no folder, and could not be fetched from Hugging Face: {cause}") from error


def _terminal_bar() -> type:
    """The hub's own bars also go into log files, and show even when nothing has to be fetched."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(disable=None, leave=False, delay=1)
            super().__init__(*arguments, **options)

    return Bar
