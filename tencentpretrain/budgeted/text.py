"""What `train` needs to know of a corpus before it has a tokenizer. None of this imports torch."""

import math
from typing import NamedTuple

from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.config.budget import Budget
from tencentpretrain.config.data import CorpusConfig, ReadingConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.data.corpus import LINES, Corpus
from tencentpretrain.data.opening import folder_files, matching
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.runtime.logs import quiet
from tencentpretrain.runtime.place import usable_cores

LEAST_BYTES, LEAST_TEXTS = 20_000, 10
_SURVEYED_BYTES = 64_000_000  # More text changes neither the vocabulary nor the held-out share.
_LEAST_READ_BYTES = 32_000_000
_BYTES_PER_TOKEN = 6  # Generous, so that a run rarely sees its share of a large corpus twice.
_BYTES_PER_CORE_SECOND = 150_000  # Of the budget. Tokenizing so much takes about a twentieth of it.
_MOST_PROCESSES = 8  # The one that cuts and writes the examples keeps up with no more.
_BYTES_PER_PROCESS = 2_000_000
_HELD_OUT_BYTES, _MOST_HELD_OUT = 200_000, 0.05

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_LEAST_WHOLE_FILES, _LARGEST_WHOLE_FILE = 20, 1_500_000  # So that the least that is read holds as many.


class Text(NamedTuple):
    """A corpus, and how it is to be read."""

    flags: Flags
    bytes: int
    """Of the text that was counted, in UTF-8."""
    all_bytes: float
    """The same, or a guess if there is more than was counted."""
    processes: int
    """How many are worth starting to tokenize it."""

    @property
    def is_cut(self) -> bool:
        """Whether the run will likely read only a part of it."""
        return self.all_bytes > self.flags.get("max_text_bytes", math.inf)

    @property
    def read_bytes(self) -> float:
        """How much of it the run will likely read."""
        return min(self.all_bytes, self.flags.get("max_text_bytes", math.inf))

    @property
    def longest_row(self) -> int:
        """Held-out text must fill a row, even if its documents are shorter than most and its tokens are long."""
        return max(16, 2 ** math.floor(math.log2(_MOST_HELD_OUT * self.bytes / 32)))

    @property
    def split(self) -> str:
        """It follows from the corpus alone, so that runs that read all of it are scored on the same text."""
        percent = round(100 * min(_MOST_HELD_OUT, _HELD_OUT_BYTES / self.bytes), 1)
        return f"{100 - percent:g},{percent:g}"


def survey(settings: Settings, budget: Budget) -> Text:
    """Count the corpus's text, and refuse one that is too small to train and validate on."""
    flags: Flags = {"file_as_document": True} if _holds_whole_documents(settings) else {}
    processes = min(_MOST_PROCESSES, usable_cores())
    limit = settings["max_text_bytes"] or _affordable_bytes(budget, settings["total_tokens"], processes)
    config = settings.build(CorpusConfig, **flags, max_text_bytes=min(limit, _SURVEYED_BYTES))
    reading, size, texts = settings.build(ReadingConfig), 0, 0
    with quiet():  # The steps will say the same.
        corpus = Corpus(config, reading, LINES, Tally(reading.skip_bad_rows), settings.in_memory)
        for row in corpus:
            size, texts = size + row.bytes, texts + 1
    if size < LEAST_BYTES or texts < LEAST_TEXTS:
        raise InputError(
            f"{corpus.name}: has {size:,} bytes in {texts} texts, too little to hold some out; "
            f"train needs at least {LEAST_BYTES:,} bytes in {LEAST_TEXTS} texts (lines, records or whole files)"
        )
    all_bytes: float = size
    if corpus.is_cut:
        flags["max_text_bytes"] = limit
        all_bytes = 2 * max(size, corpus.size) if corpus.size else math.inf  # Files are often compressed.
    return Text(flags, size, all_bytes, min(processes, math.ceil(size / _BYTES_PER_PROCESS)))


def _affordable_bytes(budget: Budget, total_tokens: int | None, processes: int) -> int:
    tokens = max(budget.tokens or 0, total_tokens or 0)
    wanted = _BYTES_PER_TOKEN * tokens + _BYTES_PER_CORE_SECOND * processes * (budget.seconds or 0)
    return min(max(_LEAST_READ_BYTES, math.ceil(wanted)), 10**15)


def _holds_whole_documents(settings: Settings) -> bool:
    """Many small files that are no tables are code, pages or books, whose line ends matter."""
    roots = [root for name in settings["corpus_path"] for root in matching(name)]
    if any(map(settings.is_given, ("file_as_document", "json_format_corpus", "text_column"))) or settings.in_memory:
        return False
    with quiet():
        files = [path for root in roots for path in (folder_files(root, True) if root.is_dir() else [root])]
    if len(files) < _LEAST_WHOLE_FILES or not all(path.is_file() for path in files):
        return False
    documents = [path for path in files if _DATA_SUFFIXES.isdisjoint(map(str.lower, path.suffixes))]
    small = [path for path in documents if path.stat().st_size <= _LARGEST_WHOLE_FILE]
    data_bytes = sum(path.stat().st_size for path in {*files} - {*small})
    return 2 * len(small) > len(files) and sum(path.stat().st_size for path in small) > data_bytes
