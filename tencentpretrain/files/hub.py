"""Find a Hugging Face model: a folder, or `hf:NAME[@REVISION]` on the hub. Only data files are fetched, never code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tencentpretrain.errors import InputError, import_extra
from tencentpretrain.files import ledger
from tencentpretrain.files.json_text import read_optional_object

SMALL_FILES = ("*.json", "*.model", "vocab.txt", "merges.txt", "chat_template.jinja")
PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NOT_TORCH = ("onnx/*", "openvino/*", "coreml/*")
_LOG_IN = "run `hf auth login` or set HF_TOKEN, with a token"


def is_huggingface(path: str | Path) -> bool:
    """Say whether `path` is hf:NAME or the folder of a Hugging Face model or tokenizer."""
    if str(path).startswith("hf:"):
        return True
    marks = ("modules.json", "tokenizer.json", "tokenizer_config.json")
    has_mark = any(Path(path, name).is_file() for name in marks)
    return has_mark or "model_type" in read_optional_object(Path(path, "config.json"))


def holds_only_an_adapter(folder: Path) -> bool:
    """Say whether the folder has a peft adapter, and no model."""
    return (folder / PEFT_CONFIG).is_file() and not (folder / "config.json").is_file()


def absolute_name(name: str | Path) -> str:
    """Return a name for the model that holds in any working directory: hf:NAME, or its whole path."""
    return str(name) if str(name).startswith("hf:") else str(Path(name).resolve())


def fetch(name: str | Path, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """Return the model's folder, with at least those of its files that match `patterns`."""
    bare = str(name).removeprefix("hf:")
    if Path(bare).is_dir():
        for file in (file for pattern in patterns for file in Path(bare).glob(pattern)):
            ledger.note(file, "input")  # transformers opens them itself.
        return Path(bare)
    hub = import_extra("huggingface_hub", "transformers", str(name))
    repository, is_pinned, revision = bare.partition("@")
    if is_pinned and not revision:
        raise InputError(f"{name}: a branch, tag or commit must follow the @")
    wanted = {"revision": revision or None, "allow_patterns": list(patterns), "ignore_patterns": list(_NOT_TORCH)}
    try:
        return Path(hub.snapshot_download(repository, **wanted, tqdm_class=_terminal_bar()))
    except Exception as error:  # It raises whatever the network, the name or the disk give it.
        raise InputError(f"{name}: {_explain(error, repository, revision)}") from error


def _explain(error: Exception, repository: str, revision: str) -> str:
    """Say what to do about a failed download. The hub answers 401 alike for a gated, a private and a missing model."""
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/{repository}"
    if isinstance(error, errors.GatedRepoError):
        return f"is gated: ask for access at {page}, then {_LOG_IN} of that account"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no branch, tag or commit {revision or 'main'!r}; choose one at {page}"
    answers = (one for one in (error, error.__cause__) if isinstance(one, errors.HfHubHTTPError))
    status = next((answer.response.status_code for answer in answers), None)
    if isinstance(error, errors.RepositoryNotFoundError) or status == 401:
        return f"is no folder, and no public model on Hugging Face: check its spelling; if it is private, {_LOG_IN}"
    if status == 403:
        return f"is no folder, and Hugging Face refused access: {_LOG_IN} that may read it"
    cause = next(filter(None, str(error).splitlines()), type(error).__name__)[:200]
    return f"is no folder, and could not be fetched from Hugging Face: {cause}"


def _terminal_bar() -> type:
    """Return a bar for terminals only; the hub's own also go into log files, and show even when nothing is fetched."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(disable=None, leave=False, delay=1)
            super().__init__(*arguments, **options)

    return Bar
