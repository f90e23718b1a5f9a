"""What `tencentpretrain.load_index` returns."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tencentpretrain.api.guard import plain_failures
from tencentpretrain.api.inputs import listed_inputs
from tencentpretrain.config import groups
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.retrieval import LookupConfig
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.retrieval.searcher import Searcher
from tencentpretrain.runtime.plugins import import_plugins
from tencentpretrain.tasks.rows import checked_text


class LoadedIndex:
    """An index that stays open, with its model, for any number of searches."""

    def __init__(self, path: str | os.PathLike[str], flags: Mapping[str, Any]) -> None:
        import_plugins(ProcessConfig(plugins=flags.get("plugins", ())).plugins)
        self._settings = Settings((LookupConfig, *groups.RETRIEVER), {**flags, "index_path": path})
        self._searcher = Searcher(self._settings)

    @plain_failures()
    def search(self, queries: Iterable[str], **flags: Any) -> list[list[dict[str, Any]]]:
        """Return the hits of each query, as search.py prints them. Keywords are its flags, such as `mode`."""
        if "index_path" in flags:
            raise InputError("index_path is what load_index opened")
        opened = {name: self._settings[name] for name in options_of(LookupConfig) if self._settings.is_typed(name)}
        settings = Settings((LookupConfig,), opened | flags)
        settings.log_needless()
        config = settings.build(LookupConfig)
        given = listed_inputs(queries, ["question"], [], self._settings.build(ReadingConfig))
        texts = [checked_text(one["question"] if isinstance(one, dict) else one, at) for at, one in enumerate(given)]
        texts = [text.strip() for text in texts]
        if "" in texts:
            raise InputError(f"input {texts.index('')}: the query is empty")
        tally = Tally(read=len(texts))
        rankings = list(self._searcher(texts, config, tally))
        tally.warn_of_losses("queries")
        return [
            [{"query": text, **hit} for hit in self._searcher.hits(ranking)]
            for text, ranking in zip(texts, rankings, strict=True)
        ]
