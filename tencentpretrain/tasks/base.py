"""What fine-tuning, prediction and the Python API ask of a task.

rows of a file -> `encode` -> an Item of examples -> `run` -> an output per example -> `decode`, `write`
In validation each output goes through `condense`, and all of them together to `score`.
"""

import functools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, ClassVar, NamedTuple

from torch import Tensor, nn

from tencentpretrain.batch import Batch, Metrics, Terms, metrics_of
from tencentpretrain.checkpoint.about import CheckpointAbout
from tencentpretrain.config import ModelConfig
from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.run import FinetuneConfig, PredictConfig
from tencentpretrain.config.settings import Kind
from tencentpretrain.config.tasks import ScoresConfig
from tencentpretrain.config.tools import LoadConfig
from tencentpretrain.data.example import Drawn, Example, Text, join
from tencentpretrain.data.media.listing import media_rows
from tencentpretrain.data.naming import normalize_name
from tencentpretrain.data.sentences import SentenceReader
from tencentpretrain.data.source import RowSource, source_at
from tencentpretrain.data.table import FilledColumns, TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import Diverged, InputError, import_extra
from tencentpretrain.files.cells import plain_line, table_line
from tencentpretrain.files.table_formats import as_text
from tencentpretrain.loading.model_config import check_inputs, settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer, no_text_tokenizer
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import starting_model
from tencentpretrain.model import Model

logger = logging.getLogger(__name__)

Cells = dict[str, Any]
RunExamples = Callable[[Sequence[Drawn]], list[Any]]
"""Returns the model's output for each example."""

_OF_DECODERS = ("decoder", "tgt_embedding", "decoder_layers_num", "share_embedding")
_OF_LANGUAGE_MODELS = ("has_lmtarget_bias", "prefix_lm_loss", "label_smoothing", "ignore_index")


class Item(NamedTuple):
    """An item is one encoded row. A long row may need several examples."""

    cells: Cells
    examples: Sequence[Drawn]
    notes: Any = None  # What decoding needs besides.


class Result(NamedTuple):
    """A result pairs an item with the model's outputs for it."""

    item: Item
    outputs: list[Any]  # One per example.


class Table(NamedTuple):
    """A table holds the rows of one split, with the tally of what was wrong in them."""

    name: str
    rows: list[TableRow]
    tally: Tally


class Task(ABC):
    """A task reads rows, encodes them for the model, and turns the model's outputs into predictions and scores."""

    name: ClassVar[str]
    target: str
    """Its head, in str2target."""
    metric: str
    """Picks the best model, unless --best_metric does."""
    other_metrics: tuple[str, ...] = ()
    """What that flag may name besides it and `loss`."""
    mean_f1: ClassVar[str | None] = None
    """Its name for the mean F1 of all classes, which that flag also takes as `macro_f1`."""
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
    has_general_head: ClassVar[bool] = False
    """Whether its head is the same whatever the labels are, so that a stored one is always kept."""
    defers_examples: ClassVar[bool] = False
    """Whether its examples are made when needed only to save memory, and so are the same each time."""
    writes_header: ClassVar[bool] = True
    """Whether its own prediction file has one."""
    own_suffix: ClassVar[str | None] = None
    """The suffix that names the format which `write` has anyway."""
    original_tokenizer: ClassVar[str] = "bert"
    """The kind that the original's script always uses, and so its fine-tuned checkpoints need."""
    encodes_otherwise: ClassVar[bool] = False
    """Whether the original builds this task's inputs in another way."""
    batch_tokens: int | None = None
    """If set, a training batch is filled with up to this many tokens."""

    def __init__(self, source: ModelSource, training: bool) -> None:
        self.source, self.settings, self.training = source, source.settings, training
        self._built: dict[type, Any] = {}
        self.reading = self.group(ReadingConfig)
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
        if training and self.scorer:
            self.library: Any = import_extra(self.scorer, "metrics", f"scoring {self.name}")
        self.towers = self.choose_towers()
        if self.reads == ("patch",):
            self.tokenizer = no_text_tokenizer(self.settings)
            self.settings.mark_needless(["seq_length"], "there is no text")
        else:
            kind = self.original_tokenizer if self.is_original else "bert"
            self.tokenizer = choose_tokenizer(self.settings, [source.stored], kind=kind)
        # LoadConfig has what training and prediction share, and needs no files. The towers may have set seq_length.
        self.running = self.group(LoadConfig)
        self.seq_length = self.running.seq_length
        self.columns: dict[str, bool] | None = None if training else source.about.get("columns")
        """The inputs that the model was trained on, if that is known, and whether every row had each."""
        self.column_names: dict[str, str] = {} if training else dict(source.about.get("column_names", {}))
        """What the training table called them."""

    def group(self, kind: type[Kind]) -> Kind:
        """Return a group of the settings. It is built at first use, since prediction lacks the flags of training."""
        if kind not in self._built:
            self._built[kind] = self.settings.build(kind)
        return self._built[kind]

    # Reading.

    def tables(self) -> dict[str, Table]:
        """Return the labelled rows of train and, if there are any, of dev and test."""
        files = self.group(FinetuneConfig)
        paths = {"train": files.train_path, "dev": files.dev_path, "test": files.test_path}
        in_memory = self.settings.in_memory
        return {split: self.table(source_at(path, in_memory), split) for split, path in paths.items() if path}

    def table(self, path: RowSource, split: str, tally: Tally | None = None) -> Table:
        """Read the labelled rows of one split, of which there must be at least one."""
        tally = tally or Tally(self.reading.skip_bad_rows)
        tally.column_names = {} if split == "train" else dict(self.column_names)
        if not (rows := list(self.labelled_rows(path, split, tally))):
            raise InputError(f"{path}: has no usable row")
        if split == "train":
            self.column_names |= tally.column_names
        texts = FilledColumns(self.inputs + self.optional_inputs)
        for row in rows:
            texts.note(row.cells)
        texts.check(path)
        return Table(str(path), rows, tally)

    def labelled_rows(self, path: RowSource, split: str, tally: Tally) -> Iterator[TableRow]:
        """Yield the rows that have a label, and report the others to `tally`."""
        for row in self.rows(path, tally, self.label_columns(split)):
            if row.cells[self.label_column].strip():
                yield row
            else:
                tally.bad_row(f"{row.place}: the {self.label_column} is empty")

    def label_columns(self, split: str) -> list[str]:
        """Return the columns that a labelled row of this split needs besides the inputs."""
        return [self.label_column]

    def input_columns(self) -> tuple[list[str], list[str]]:
        """Return the columns that every row needs, and those that it may have."""
        columns = self.columns or dict.fromkeys(self.inputs, True) | dict.fromkeys(self.optional_inputs, False)
        return [name for name in columns if columns[name]], [name for name in columns if not columns[name]]

    def rows(self, path: RowSource, tally: Tally, labels: Sequence[str] = ()) -> Iterator[TableRow]:
        """Yield the rows with the task's input columns, and with the columns `labels`."""
        required, optional = self.input_columns()
        if "path" in required:
            return media_rows(path, [*labels, *required], optional, tally, self.reading)
        return read_table(path, [*labels, *required], optional, tally, self.reading, self.list_columns)

    def items(self, rows: Iterable[TableRow], tally: Tally) -> Iterator[Item]:
        """Encode the rows. `tally` counts them, and decides whether a bad one is skipped or ends the run."""
        for row in rows:
            with tally.guard(row.place):
                item = self.encode(row.cells, tally)
                tally.read += 1
                yield item

    def learn(self, tables: dict[str, Table]) -> None:
        """Take from the training rows what the model must know, such as the labels."""
        train = tables["train"]
        self.columns = self._columns_of(train)
        needed = {name for name, always in self.columns.items() if always}
        for table in tables.values():
            own = self._columns_of(table)
            if not needed <= own.keys() <= self.columns.keys():
                raise InputError(f"{table.name}: has the columns {[*own]}, but {train.name} has {[*self.columns]}")

    def adapt_to(self, items: dict[str, list[Item]]) -> None:  # noqa: B027
        """Settle what depends on the encoded rows of all splits."""

    def start_splits(self) -> Sequence[str]:
        """Return the splits whose items need something of the starting model."""
        return ()

    def start_outputs(self, items: Sequence[Item], run: RunExamples) -> list[Any]:
        """Return that for each item, in plain types, since the state keeps it."""
        outputs = iter(run([example for item in items for example in item.examples]))
        return [[self.condense(item.cells, next(outputs)) for _ in item.examples] for item in items]

    def take_start(self, item: Item, outputs: Sequence[Any]) -> None:  # noqa: B027
        """Put into an item's labels what the starting model made of it."""

    def family(self, cells: Cells) -> Hashable:
        """Return what rows share if holding out only some of them would flatter the score. Copies do."""
        return tuple(str(cells.get(name)) for name in self.inputs + self.optional_inputs)

    def classes(self, cells: Cells) -> tuple[int, ...]:
        """Return the ids of a labelled row's classes, of which held-out rows get an even share."""
        return ()

    def restore(self) -> None:
        """Take from the checkpoint what `learn` once took from the training rows."""
        if (stored := self.source.about.get("task", self.name)) != self.name:
            raise InputError(f"{self.source.stored[0]}: is a model for {stored}, not for {self.name}")

    def about(self) -> CheckpointAbout:
        """Return what a checkpoint must record for `restore`."""
        settings = {"seq_length": self.seq_length}
        about = CheckpointAbout(
            tokenizer=self.tokenizer.to_dict(), task=self.name, columns=self.columns, settings=settings
        )
        if names := {ours: name for ours, name in self.column_names.items() if normalize_name(name) != ours}:
            about["column_names"] = names
        return about

    # The model.

    def choose_towers(self) -> dict[str, Any]:
        """Return the settings that give the model two towers, if this task needs them."""
        if not self.needs_dual and self.source.described.encoder == "dual":
            raise InputError("this task has one input, but the dual encoder takes two")
        return choose_towers(self.source, self.shares_towers) if self.needs_dual and len(self.reads) == 1 else {}

    @functools.cached_property
    def config(self) -> ModelConfig:
        """The architecture is known once the task has learnt or been restored."""
        return self.model_config()

    def model_config(self, **decided: Any) -> ModelConfig:
        """Return the architecture: the config's embedding and encoder, under the task's head."""
        decided = {"target": (self.target,), "decoder": None} | self.towers | decided
        unused = ["target"]
        if not decided["decoder"]:
            unused += [*_OF_DECODERS, *_OF_LANGUAGE_MODELS]
        if not self.needs_dual and self.target not in ("mlm", "lm"):
            unused.append("tie_weights")
        self.settings.mark_needless(unused, "the task brings its own head")
        if self.target != "ner":  # A checkpoint may come with one.
            decided["crf_target"] = False
        config = settle_model_config(self.source, self.tokenizer, **decided)
        check_inputs(config, self.reads, "this task")
        config.check_length(self.seq_length)
        return config

    def new_model(self, is_resumed: bool) -> Model:
        """Build the model to train, with its starting weights."""
        keeps_head = is_resumed or self.has_general_head or self.keeps_stored_head()
        fresh_heads = [] if keeps_head else [self.target]
        return starting_model(self.source, self.config, self.group(FinetuneConfig).seed, fresh_heads=fresh_heads)

    def keeps_stored_head(self) -> bool:
        """Return whether a head in the starting checkpoint means what this run's does."""
        own = self.about()
        return all(self.source.about.get(key, own.get(key)) == own.get(key) for key in ("task", "labels"))

    def forward(self, batch: Batch, model: nn.Module) -> Terms:
        """Return the loss terms of a labelled batch."""
        return model(batch)

    def training_metrics(self, terms: Terms) -> Metrics:
        """Turn the summed terms of some steps into the numbers that are reported."""
        return metrics_of(terms)

    def run(self, model: nn.Module, batch: Batch, examples: Sequence[Example]) -> Sequence[Any]:
        """Return an output per example, on the host."""
        (logits,) = self.logits(model, batch).values()
        return logits.unbind()

    # Rows in, results out.

    @abstractmethod
    def encode(self, cells: Cells, tally: Tally) -> Item:
        """Encode a row, with its labels if it has them. Raise InputError if the row cannot be used."""

    @abstractmethod
    def decode(self, result: Result) -> Any:
        """Return the prediction as the Python API gives it."""

    def decode_with_scores(self, result: Result) -> Any:
        """Return what the Python API gives with `scores=True`."""
        raise InputError(f"{self.name} has no probabilities to give; leave out scores")

    @property
    def label_names(self) -> list[Any] | None:
        """The labels in the order of the model's outputs, if the task has any."""
        return None

    def condense(self, cells: Cells, output: Any) -> Any:
        """Return what `score` needs of one output for a labelled row, since that is kept for a whole table."""
        return output

    def condensed(self, results: Iterable[Result]) -> list[Result]:
        """Return the results as `score` takes them."""
        return [Result(item, [self.condense(item.cells, one) for one in outputs]) for item, outputs in results]

    @abstractmethod
    def score(self, results: Sequence[Result]) -> Metrics:
        """Log and return the scores of condensed results. If `loss` is not among them, another pass measures it."""

    def header(self) -> list[str]:
        """Return the columns of the prediction file."""
        scores = self.group(ScoresConfig)
        columns = {"label": True, "logits": scores.output_logits, "prob": scores.output_prob}
        return [name for name, is_wanted in columns.items() if is_wanted]

    def values(self, result: Result) -> list[Any]:
        """Return a result's row of a prediction file whose format has numbers and lists."""
        return [self.decode(result)]

    def label_chances(self, result: Result) -> list[float]:
        """Return the cells of the `chance_columns`."""
        return []

    def chance_columns(self) -> list[str]:
        """Return a column per label, for the formats that follow a suffix, if --output_prob asks for probabilities."""
        return []

    def cells(self, result: Result) -> list[str]:
        """Return a result's row of a prediction file of text."""
        return list(map(as_text, self.values(result)))

    def observed(self, results: Iterator[Result]) -> Iterator[Result]:
        """Pass the results of a file on to be written. A task may log something about them."""
        return results

    def write(self, file: BinaryIO, results: Iterable[Result | None]) -> None:
        """Write the task's own prediction file. A skipped row is None and gets empty cells, to keep rows aligned."""
        line = plain_line if self.group(PredictConfig).plain_cells else table_line
        header = self.header()
        if self.writes_header:
            file.write(line(header))
        for result in results:
            file.write(line(self.cells(result) if result else [""] * len(header)))

    # For subclasses.

    def tokenize(self, text: str, tally: Tally) -> list[int]:
        """Return the ids of a text, and count its unknown tokens in `tally`."""
        ids = self.tokenizer.encode(text)
        tally.count_tokens(ids, self.tokenizer.find_special("unk"))
        return ids

    def frame(self, texts: Iterable[str], tally: Tally) -> tuple[Text, bool]:
        """Return one text or a pair between their special tokens, and whether seq_length cut them."""
        framed = self.tokenizer.frame([self.tokenize(text, tally) for text in texts], self.seq_length)
        return Text(join(framed.ids), framed.first_segment), framed.was_cut

    def frame_sentence(self, text: str, tally: Tally) -> tuple[Text, bool]:
        """Frame a text that becomes a vector by itself, and so follows the default prompt of a sentence model."""
        return self._sentence_reader.text(text, self.seq_length, tally)

    @functools.cached_property
    def _sentence_reader(self) -> SentenceReader:
        return SentenceReader(self.tokenizer, self.source.about.get("sentence"))

    def frame_row(self, cells: Cells, tally: Tally) -> Text:
        """Frame a row's text_a and text_b, and count the row in `tally` if it was cut."""
        text, was_cut = self.frame((cells[column] for column in ("text_a", "text_b") if column in cells), tally)
        tally.truncated += was_cut
        return text

    def logits(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Return the model's outputs on the host, or raise Diverged if they are not finite."""
        logits = {name: values.float().cpu() for name, values in model(batch, predict=True).items()}
        if not all((values < float("inf")).all() for values in logits.values()):  # Heads pad with -inf.
            raise Diverged("the model's outputs are not finite")
        return logits

    def _columns_of(self, table: Table) -> dict[str, bool]:
        counts = Counter(name for row in table.rows for name in row.cells if name in self.inputs + self.optional_inputs)
        return {name: count == len(table.rows) for name, count in counts.items()}
