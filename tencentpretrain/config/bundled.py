"""Find a config file: the user's own if the path exists, else the bundled one of that name."""

from pathlib import Path

from tencentpretrain.errors import InputError, suggest
from tencentpretrain.files.hub import is_huggingface

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel, beside it in a checkout.
MODELS_FOLDER = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"


def bundled_configs() -> dict[str, Path]:
    """Return them by name: `bert/mini` for models/bert/mini_config.json, `gpt2` for models/gpt2/config.json."""
    return {_name(path.relative_to(MODELS_FOLDER)): path for path in sorted(MODELS_FOLDER.glob("*/*config.json"))}


def find_config(path_or_name: str) -> Path:
    """Return the file at this path, or else the bundled config of this name."""
    path = Path(path_or_name)
    if path.is_file():
        return path
    if is_huggingface(path_or_name):
        raise InputError(f"{path_or_name}: is a Hugging Face model; give it as the model's path, not --config_path")
    bundled = bundled_configs()
    name = _name(path).removeprefix("models/")
    if name not in bundled:
        raise InputError(f"{path}: no such config file or bundled config{suggest(name, bundled)}")
    return bundled[name]


def _name(path: Path) -> str:
    return path.as_posix().removesuffix("config.json").rstrip("_/")
