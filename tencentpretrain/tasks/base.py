"""What fine-tuning and prediction ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from tencentpretrain.config.data import ReadingConfig
from tencentpretrain.config.run import PredictConfig
from tencentpretrain.data.example import Example
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.table import TableRow, read_table
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.training.meter import Metrics


class Task(ABC):
    target: ClassVar[str]
    """Its head, in str2target."""
    metric: ClassVar[str]
    """Picks the best model; higher is better."""
    columns: ClassVar[tuple[str, ...]]
    optional_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tokenizer: Tokenizer, seq_length: int, labels: LabelSet) -> None:
        self.tokenizer, self.seq_length, self.labels = tokenizer, seq_length, labels

    @classmethod
    def rows(
        cls, path: str, reading: ReadingConfig, tally: Tally, labelled: bool, columns: Mapping[str, bool] | None = None
    ) -> Iterator[TableRow]:
        """`columns` are those that the model was trained on, if that is known, and whether every row had each."""
        columns = columns or dict.fromkeys(cls.columns, True) | dict.fromkeys(cls.optional_columns, False)
        required, optional = ([name for name in columns if columns[name] == always] for always in (True, False))
        return read_table(path, ["label"] * labelled + required, optional, tally, reading.encoding)

    def examples(self, rows: Iterable[TableRow], tally: Tally) -> Iterator[Example]:
        for row in rows:
            try:
                example = self.encode(row.cells, tally)
            except InputError as error:
                tally.bad_row(f"{row.place}: {error}")
            else:
                tally.read += 1
                yield example

    @abstractmethod
    def encode(self, cells: dict[str, str], tally: Tally) -> Example:
        """With labels if the row has a label. Raises InputError if the row cannot be used."""

    @abstractmethod
    def score(self, examples: Sequence[Example], outputs: Tensor) -> Metrics:
        """Score the logits of labelled examples, and log the result."""

    @abstractmethod
    def header(self, config: PredictConfig) -> list[str]:
        """The columns of a prediction file."""

    @abstractmethod
    def decode(self, output: Tensor, config: PredictConfig) -> list[str]:
        """The cells for one example's logits."""
