"""What fine-tuning, prediction and the Python API ask of a task.

rows of a file -> `encode` -> an Item of examples -> `run` -> an output per example -> `score`, `decode`, `write`
"""

import functools
import logging
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, ClassVar, NamedTuple

from torch import Tensor, nn

from tencentpretrain.batch import Batch, Terms
from tencentpretrain.batch.metrics import Metrics
from tencentpretrain.config import ModelConfig
from tencentpretrain.data.example import Drawn, Example, Text, join
from tencentpretrain.data.media.listing import media_rows
from tencentpretrain.data.source import RowSource
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import Diverged, InputError, import_extra
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer, no_text_tokenizer
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import starting_model
from tencentpretrain.model import Model

logger = logging.getLogger(__name__)

Cells = dict[str, Any]

_OF_DECODERS = ("decoder", "tgt_embedding", "decoder_layers_num", "share_embedding")
_OF_LANGUAGE_MODELS = ("has_lmtarget_bias", "prefix_lm_loss", "label_smoothing", "ignore_index")


class Item(NamedTuple):
    """A row, encoded. A long one may need several examples."""

    cells: Cells
    examples: Sequence[Drawn]
    notes: Any = None  # What decoding needs besides.


class Result(NamedTuple):
    item: Item
    outputs: list[Any]  # One per example.


class Table(NamedTuple):
    name: str
    rows: list[TableRow]
    tally: Tally


class Task(ABC):
    name: ClassVar[str]
    target: str
    """Its head, in str2target."""
    metric: str
    """Picks the best model."""
    scorer: ClassVar[str | None] = None
    """The library that computes it."""
    lower_is_better: ClassVar[bool] = False
    inputs: ClassVar[tuple[str, ...]] = ("text_a",)
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    label_column: ClassVar[str] = "label"
    list_columns: ClassVar[tuple[str, ...]] = ()
    reads: ClassVar[tuple[str, ...]] = ("text",)
    """The model's ModelConfig.input_kind, or that of each of its sides."""
    needs_dual: ClassVar[bool] = False
    shares_towers: ClassVar[bool] = False
    keeps_last = False
    """Whether the last model is saved rather than the best."""
    saves_epochs: ClassVar[bool] = False
    original_tokenizer: ClassVar[str] = "bert"
    """The kind that the original's script always uses, and so its fine-tuned checkpoints need."""
    encodes_otherwise: ClassVar[bool] = False
    """Whether the original builds this task's inputs in another way."""

    def __init__(self, source: ModelSource, training: bool) -> None:
        self.source, self.settings, self.training = source, source.settings, training
        self.is_original = not training and not source.about
        """Whether the original fine-tuned the model, whose way of encoding must then be kept."""
        has_head = any(name.startswith("output_layer") for name in source.tensors)
        if training and self.encodes_otherwise and has_head and not source.about:
            logger.warning(
                "%s: the original fine-tuned it on inputs encoded otherwise, so it scores lower until it is trained "
                "here; inference keeps the original's encoding",
                source.stored[0],
            )
        # A missing library must not show only after the first epoch.
        self.library: Any = (
            import_extra(self.scorer, "metrics", f"scoring {self.name}") if training and self.scorer else None
        )
        self.towers = self.choose_towers()
        kind = self.original_tokenizer if self.is_original else "bert"
        has_text = self.reads != ("patch",)
        self.tokenizer = (
            choose_tokenizer(self.settings, [source.stored], kind=kind)
            if has_text
            else no_text_tokenizer(self.settings)
        )
        self.settings.mark_needless(["seq_length"] * (not has_text), "there is no text")
        self.seq_length: int = self.settings["seq_length"]
        self.columns: dict[str, bool] | None = None if training else source.about.get("columns")
        """The inputs that the model was trained on, if that is known, and whether every row had each."""

    # Reading.

    def tables(self) -> dict[str, Table]:
        """The labelled rows of train and, if there are any, of dev and test."""
        paths = {split: self.settings[f"{split}_path"] for split in ("train", "dev", "test")}
        return {split: self.table(path, split) for split, path in paths.items() if path}

    def table(self, path: RowSource, split: str, tally: Tally | None = None) -> Table:
        tally = tally or Tally(self.settings["skip_bad_rows"])
        if not (rows := list(self.labelled_rows(path, split, tally))):
            raise InputError(f"{path}: has no usable row")
        return Table(str(path), rows, tally)

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        for row in self.rows(path, tally, self.label_columns(split)):
            if row.cells[self.label_column].strip():
                yield row
            else:
                tally.bad_row(f"{row.place}: the {self.label_column} is empty")

    def label_columns(self, split: str) -> list[str]:
        return [self.label_column]

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        columns = self.columns or dict.fromkeys(self.inputs, True) | dict.fromkeys(self.optional_inputs, False)
        required, optional = ([name for name in columns if columns[name] == always] for always in (True, False))
        if "path" in required:
            return media_rows(path, [*labels, *required], optional, tally, self.settings["encoding"])
        return read_table(path, [*labels, *required], optional, tally, self.settings["encoding"], self.list_columns)

    def items(self, rows: Iterable[TableRow], tally: Tally) -> Iterator[Item]:
        for row in rows:
            with tally.guard(row.place):
                item = self.encode(row.cells, tally)
                tally.read += 1
                yield item

    def learn(self, tables: dict[str, Table]) -> None:
        """Take from the training rows what the model must know, such as the labels."""
        self.columns = self._columns_of(tables["train"])
        for table in tables.values():
            own, needed = self._columns_of(table), {name for name, always in self.columns.items() if always}
            if not needed <= own.keys() <= self.columns.keys():
                raise InputError(
                    f"{table.name}: has the columns {[*own]}, but {tables['train'].name} has {[*self.columns]}"
                )

    def restore(self) -> None:
        """Take the same from the checkpoint."""
        if (stored := self.source.about.get("task", self.name)) != self.name:
            raise InputError(f"{self.source.stored[0]}: is a model for {stored}, not for {self.name}")

    def about(self) -> dict[str, Any]:
        """What `restore` will read."""
        settings = {"seq_length": self.seq_length}
        return {"tokenizer": self.tokenizer.to_dict(), "task": self.name, "columns": self.columns, "settings": settings}

    # The model.

    def choose_towers(self) -> dict[str, Any]:
        if self.settings["encoder"] == "dual" and not self.needs_dual:
            raise InputError("this task has one input, but the dual encoder takes two")
        return choose_towers(self.source, self.shares_towers) if self.needs_dual and len(self.reads) == 1 else {}

    @functools.cached_property
    def config(self) -> ModelConfig:
        """Known once the task has learnt or been restored."""
        return self.model_config()

    def model_config(self, **decided: Any) -> ModelConfig:
        """The embedding and encoder of the config, under the task's head."""
        decided = {"target": (self.target,), "decoder": None} | self.towers | decided
        unused = ("target", *(() if decided["decoder"] else (*_OF_DECODERS, *_OF_LANGUAGE_MODELS)))
        unused += ("tie_weights",) * (not self.needs_dual and self.target not in ("mlm", "lm"))
        self.settings.mark_needless(unused, "the task brings its own head")
        if self.target != "ner":  # A checkpoint may come with one.
            decided["crf_target"] = False
        config = settle_model_config(self.source, self.tokenizer, **decided)
        check_inputs(config, self.reads, "this task")
        config.check_length(self.seq_length)
        return config

    def new_model(self, is_resumed: bool) -> Model:
        """With its starting weights."""
        fresh_heads = [self.target] * (not is_resumed and not self.keeps_stored_head())
        return starting_model(self.source, self.config, self.settings["seed"], fresh_heads=fresh_heads)

    def keeps_stored_head(self) -> bool:
        """Whether a head in the starting checkpoint means what this run's does."""
        own = self.about()
        return all(self.source.about.get(key, own.get(key)) == own.get(key) for key in ("task", "labels"))

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        return model(batch)

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        """An output per example, on the host."""
        (logits,) = self.logits(model, batch).values()
        return logits.unbind()

    # Rows in, results out.

    @abstractmethod
    def encode(self, cells: Cells, tally: Tally) -> Item:
        """With labels if the row has them. Raises InputError if the row cannot be used."""

    @abstractmethod
    def decode(self, result: Result) -> Any:
        """The prediction, as the Python API returns it."""

    @abstractmethod
    def score(self, results: Sequence[Result]) -> Metrics:
        """Also logs the scores. If `loss` is not among them, another pass measures it."""

    def header(self) -> list[str]:
        return ["label"]

    def cells(self, result: Result) -> list[str]:
        return [str(self.decode(result))]

    def write(self, file: BinaryIO, results: Iterable[Result | None]) -> None:
        """A skipped row is None and gets empty cells, so that the predictions stay aligned with the table."""
        header = self.header()
        file.write(_table_line(header) if header else b"")
        for result in results:
            file.write(_table_line(self.cells(result) if result else [""] * len(header)))

    # For subclasses.

    def tokenize(self, text: str, tally: Tally) -> list[int]:
        ids = self.tokenizer.encode(text)
        tally.count_tokens(ids, self.tokenizer.find_special("unk"))
        return ids

    def frame(self, texts: Iterable[str], tally: Tally) -> tuple[Text, bool]:
        """One text or a pair between their special tokens, and whether seq_length cut them."""
        framed = self.tokenizer.frame([self.tokenize(text, tally) for text in texts], self.seq_length)
        return Text(join(framed.ids), framed.first_segment), framed.was_cut

    def frame_row(self, cells: Cells, tally: Tally) -> Text:
        text, was_cut = self.frame((cells[column] for column in ("text_a", "text_b") if column in cells), tally)
        tally.truncated += was_cut
        return text

    def logits(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """On the host."""
        logits = {name: values.float().cpu() for name, values in model(batch, predict=True).items()}
        if not all((values < float("inf")).all() for values in logits.values()):  # Heads pad with -inf.
            raise Diverged("the model's outputs are not finite")
        return logits

    def _columns_of(self, table: Table) -> dict[str, bool]:
        counts = Counter(name for row in table.rows for name in row.cells if name in self.inputs + self.optional_inputs)
        return {name: count == len(table.rows) for name, count in counts.items()}


def _table_line(cells: list[str]) -> bytes:
    # A label from a quoted cell or from JSON may hold what would break the table.
    return ("\t".join(re.sub(r"[\t\r\n]", " ", cell) for cell in cells) + "\n").encode()
