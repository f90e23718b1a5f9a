"""What an index remembers of how it was built, so that searching and appending need no flags."""

import os
from pathlib import Path
from typing import Any

from tencentpretrain.config import groups
from tencentpretrain.config.options import merged_options
from tencentpretrain.config.retrieval import PassageConfig, PrefixConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import absolute_name
from tencentpretrain.retrieval.index import Index
from tencentpretrain.retrieval.towers import Towers

# An index is a user's file, so it may set nothing else, such as a plugin or an output.
_OF_THE_MODEL = (*merged_options((*groups.MODEL, *groups.TOKENIZER)), "config_path", "lora_pretrained_model_path")
_REMEMBERED = (*_OF_THE_MODEL, *merged_options((PassageConfig, PrefixConfig)), "seq_length", "faiss_factory")


def describe_build(settings: Settings, towers: Towers, index_path: Path) -> dict[str, Any]:
    """Return the index's header, but for its terms."""
    names = [name for name in _REMEMBERED if settings.is_typed(name)]
    names += [name for name in merged_options((PrefixConfig,)) if settings.source_of(name) is not Source.DEFAULT]
    flags = {name: settings[name] for name in names}
    for name, value in flags.items():
        if settings.options[name].is_path and value and Path(value).exists():
            flags[name] = absolute_name(value)
    model = absolute_name(towers.stored.name)
    about = {"query_model": towers.identity, "passage_model": towers.passage_identity, "model_path": model}
    if not model.startswith("hf:"):
        about["model_beside"] = os.path.relpath(model, index_path.resolve().parent)
    return about | {"seq_length": towers.stored.config.seq_length, "flags": flags}


def with_remembered(settings: Settings, index: Index) -> Settings:
    """Add the flags that built the index, unless they are typed. The model's files come only with the model."""
    stored, names_a_model = index.about.get("flags", {}), settings["load_model_path"] is not None
    flags = {}
    for name in _REMEMBERED:
        if name in stored and name in settings and not settings.is_given(name):
            flags[name] = stored[name]
            if names_a_model and settings.options[name].is_path:
                del flags[name]
    if not names_a_model:
        flags["load_model_path"] = _model_of(index)
    return settings.replace(**flags)


def fitting_towers(settings: Settings, index: Index) -> Towers:
    """Open the model, and refuse one whose queries do not fit the index's vectors."""
    towers = Towers(settings)
    if not towers.fit_index(index.about.get("query_model")):
        raise InputError(
            f"{index.path}: was built for another model than {towers.stored.name}, or with other pooling or prefixes; "
            f"it came from {index.about.get('model_path')} as that was then. Build it again"
        )
    return towers


def _model_of(index: Index) -> str:
    """A folder that holds both the index and its model may have been moved or copied."""
    name = str(index.about.get("model_path"))
    if name.startswith("hf:"):
        return name
    beside = index.path.resolve().parent / str(index.about.get("model_beside", name))
    for path in (beside, Path(name)):
        if path.exists():
            return os.path.normpath(path)
    raise InputError(f"{index.path}: its model is no longer at {name}; name it with --load_model_path")
