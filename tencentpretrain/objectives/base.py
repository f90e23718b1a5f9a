"""What an objective is made of."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tencentpretrain.batch import Ints
from tencentpretrain.checkpoint.image_tokenizer import ImageTokenizer
from tencentpretrain.config import DataConfig, ModelConfig
from tencentpretrain.config.data import PreprocessConfig
from tencentpretrain.config.run import DEFAULT_CONFIG
from tencentpretrain.data.corpus import LINES, CorpusFormat
from tencentpretrain.data.example import Answers, Example, join
from tencentpretrain.data.labels import LabelSet
from tencentpretrain.data.legacy import LegacyDataset, Record
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.masking import Masker
from tencentpretrain.data.megatron import Arrangement, MegatronFiles
from tencentpretrain.data.store import Dataset
from tencentpretrain.data.tally import Tally
from tencentpretrain.errors import InputError
from tencentpretrain.tokenizers import Tokenizer
from tencentpretrain.training import Trainer

Items = list[list[int]]
"""An example as it is stored: runs of ids, whose meaning its builder and loader agree on."""


@dataclass(frozen=True)
class Recipe:
    """Holds what builders and loaders need besides the text."""

    config: DataConfig
    tokenizer: Tokenizer
    tgt_tokenizer: Tokenizer  # The same one, unless the objective has two vocabularies.
    prefix_lm_loss: bool = False
    labels: LabelSet | None = None
    model: ModelConfig | None = None  # Loaders have it; builders do not.
    image_tokenizer: ImageTokenizer | None = None
    training: bool = False  # Whether a loader may augment.
    dataset_number: int = 0  # Of a loader's dataset within a mixture.


class Line(NamedTuple):
    """Holds a row of the corpus, by column."""

    texts: dict[str, str]
    ids: dict[str, list[int]]


class DatasetBuilder(ABC):
    """Cuts a corpus into stored examples. Whatever is random belongs in the loader, where it is new every epoch."""

    format: ClassVar[CorpusFormat] = LINES
    special_tokens: ClassVar[tuple[str, ...]] = ("cls", "sep")
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields of DataConfig that this objective reads, besides seq_length. The others are logged as needless."""
    least_seq_length: ClassVar[int] = 2
    least_documents: ClassVar[int] = 1
    has_target_tokenizer: ClassVar[bool] = False
    has_text: ClassVar[bool] = True
    has_image_codes: ClassVar[bool] = False

    def __init__(self, recipe: Recipe, preprocessing: PreprocessConfig, tally: Tally) -> None:
        self.recipe, self.config, self.preprocessing, self.tally = recipe, recipe.config, preprocessing, tally
        self.check(recipe)
        if len(recipe.tokenizer):
            self.cls, self.sep = recipe.tokenizer.special("cls"), recipe.tokenizer.special("sep")
            self.opening, self.decoder_opening = recipe.tokenizer.opening, recipe.tgt_tokenizer.decoder_opening
        self.labels: dict[str, int] = {}  # Class labels, numbered as they appear.

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        """Refuse a tokenizer or a length that this objective cannot work with."""
        for role in cls.special_tokens:
            recipe.tokenizer.special(role)
        if recipe.config.seq_length < cls.least_seq_length:
            processor = recipe.config.data_processor
            raise InputError(f"{processor} needs a seq_length of {cls.least_seq_length} or more")

    @property
    def draws_at_random(self) -> bool:
        """Tell whether --seed and --dup_factor matter."""
        return False

    def tokenizer_of(self, column: str) -> Tokenizer:
        """Return the tokenizer that encodes this column of the corpus."""
        return self.recipe.tokenizer

    def encode(self, texts: dict[str, str]) -> dict[str, list[int]]:
        """Turn a line's texts into ids, by column. This runs in the worker processes."""
        columns = [column for column in self.format.columns if column in texts and column != "label"]
        return {column: self.tokenizer_of(column).encode(texts[column]) for column in columns}

    @abstractmethod
    def examples(self, lines: Iterable[Line]) -> Iterator[Items]:
        """Yield the examples to store. `lines` is a whole document if the format has documents, else one line."""

    @classmethod
    def arrange(cls, files: MegatronFiles, recipe: Recipe) -> Arrangement:
        """Form the same examples from the items of Megatron's files, if their lengths suffice for that."""
        processor = recipe.config.data_processor
        raise InputError(f"{files.path}: Megatron's files serve ict, bert, albert, mlm, t5 and lm, but not {processor}")

    def cut(self, ids: list[int], length: int) -> list[int]:
        """Shorten `ids` to `length`, and tally it if any were lost."""
        self.tally.truncated += len(ids) > length
        return ids[:length]


class CorpusLoader(DataLoader):
    """Serves a range of a dataset's documents, from our format or from the original's."""

    record_shapes: ClassVar[tuple[str, ...]] = ()
    """The shapes that the original gives this objective's records; see data/legacy.py."""
    record_surplus: ClassVar[int] = 0
    """How many ids more than seq_length such a record's row has."""

    def __init__(self, dataset: Dataset | LegacyDataset, documents: range, recipe: Recipe) -> None:
        super().__init__(recipe.config.seq_length)
        self.dataset, self.documents, self.recipe, self.config = dataset, documents, recipe, recipe.config
        self.indices, self.documents_num = dataset.examples_of(documents), len(documents)
        self.fingerprint = dataset.fingerprint  # A resumed run must find it unchanged.
        if len(recipe.tokenizer):
            self.cls, self.sep = recipe.tokenizer.special("cls"), recipe.tokenizer.special("sep")
            self.opening, self.decoder_opening = recipe.tokenizer.opening, recipe.tgt_tokenizer.decoder_opening

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def longest(self) -> int:
        """Return the number of positions that a row may need."""
        return self.seq_length

    def example(self, index: int, rng: np.random.Generator) -> Example:
        if isinstance(self.dataset, Dataset):
            return self.from_store(self.dataset, index, rng)
        try:
            return self.from_record(self.dataset.record(self.indices[index]), rng)
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{self.dataset.path}: record {self.indices[index] + 1} is not of data_processor "
                f"{self.config.data_processor}; name the one that wrote the file"
            ) from error

    def from_store(self, dataset: Dataset, index: int, rng: np.random.Generator) -> Example:
        """Make the example `index`. Override this instead of `from_items` to read beyond one stored example."""
        return self.from_items(dataset.example(self.indices[index]), rng)

    def from_items(self, items: list[Ints], rng: np.random.Generator) -> Example:
        """Make an example from the items that the builder stored."""
        raise NotImplementedError

    def from_record(self, record: Record, rng: np.random.Generator) -> Example:
        """Make an example from a record of the original's, or raise ValueError if it is of another objective."""
        raise NotImplementedError

    def record_ids(self, row: tuple[Sequence[int], int], length: int | None = None) -> Ints:
        """Return the real ids of an X field. The original's whole-word masking leaves `length` at odds with the ids."""
        ids, padding = row
        length = len(ids) if length is None else length
        if not 0 < length <= min(len(ids) + padding, max(len(ids), self.seq_length)):
            raise ValueError("impossible length")
        return join(ids[:length], [self.recipe.tokenizer.pad_id] * (length - len(ids)))

    @functools.cached_property
    def mask(self) -> Masker:
        """Return the function that masks a row, for the objectives that do so."""
        return Masker(self.config, self.recipe.tokenizer)

    def mask_record(self, record: Record, length: int, rng: np.random.Generator) -> tuple[Ints, Answers]:
        """Mask a record's row, unless the original stored masks with it: those are used as they are."""
        is_static = len(record) == max(map(len, self.record_shapes))
        if not is_static and length != len(record[0][0]):
            raise ValueError("the lengths do not add up")
        ids = self.record_ids(record[0], length)
        if not is_static:
            return self.mask(ids, rng)
        stored = np.array([pair for pair in record[1] if pair[0] < length], dtype=np.int64).reshape(-1, 2)
        return ids, Answers(stored[:, 0], stored[:, 1])


class PretrainTrainer(Trainer):
    """Says which model its objective needs."""

    targets: ClassVar[tuple[str, ...]]
    needs_decoder: ClassVar[bool] = False
    needs_dual: ClassVar[bool] = False
    reads: ClassVar[tuple[str, ...]] = ("text",)
    """The model's ModelConfig.input_kind, or that of each of its sides."""
    sights: ClassVar[tuple[str, ...]] = ()
    """If any, the only Encoder.sight values that do not let a token see its own label."""
    honours_prefix_lm_loss: ClassVar[bool] = False


@dataclass(frozen=True)
class Objective:
    """Names the three classes that one --data_processor stands for."""

    dataset: type[DatasetBuilder]
    dataloader: type[CorpusLoader]
    trainer: type[PretrainTrainer]
    default_config: str = DEFAULT_CONFIG
    """What a run reads if it names no config."""
