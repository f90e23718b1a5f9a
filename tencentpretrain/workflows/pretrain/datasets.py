"""Open a run's datasets, check them against the settings, and split them by document."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from tencentpretrain.config import DataConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.run import PretrainConfig
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.data.held_out import spread_splits
from tencentpretrain.data.labels import LabelSet, collect_labels
from tencentpretrain.data.legacy import LegacyDataset
from tencentpretrain.data.loader import DataLoader
from tencentpretrain.data.masking import MASKING_SETTINGS
from tencentpretrain.data.megatron import MegatronDataset, MegatronFiles, find_pair
from tencentpretrain.data.mixture import MixedLoader, source_names
from tencentpretrain.data.order import Draw
from tencentpretrain.data.store import DATASET, Dataset
from tencentpretrain.errors import InputError
from tencentpretrain.files.text import check_file
from tencentpretrain.objectives import CorpusLoader, Objective, str2objective
from tencentpretrain.objectives.base import Recipe
from tencentpretrain.objectives.cls import label_number
from tencentpretrain.tokenizers.trimmed import TrimmedTokenizer

logger = logging.getLogger(__name__)

AnyDataset = Dataset | LegacyDataset
Opened = AnyDataset | MegatronFiles

_FIXED = {name for name, option in options_of(DataConfig).items() if option.fixed_by_dataset}
_SHARED_BY_A_MIXTURE = ("data_processor", "seq_length", "tgt_seq_length")
_SPLITS = ("train", "valid", "test")
_PROBED_EXAMPLES = 64
_SCANNED_TOKENS = 1 << 22


class Part(NamedTuple):
    """The documents that one dataset gives to a split."""

    dataset: AnyDataset
    documents: range

    @classmethod
    def whole(cls, dataset: AnyDataset) -> "Part":
        """Take all of a dataset."""
        return cls(dataset, range(dataset.documents_num))


def open_dataset(name: str, titles: str | None = None) -> Opened:
    """Open a dataset of ours, of the original or of Megatron, whichever the file is."""
    if index := find_pair(name):
        return MegatronFiles(index, titles)
    path = check_file(name)
    with path.open("rb") as file:
        head = file.read(len(DATASET.magic))
    if head == DATASET.magic:
        return Dataset(path)
    if head.startswith(b"\x80"):  # The first opcode of a pickle.
        return LegacyDataset(path)
    raise InputError(f"{path}: is {'not a dataset' if head else 'empty'}; preprocess.py makes one from a corpus")


def sharing_tokenizers(datasets: Iterable[Opened]) -> list[Opened]:
    """List the datasets as they are opened, with one copy of a tokenizer that they share, since it takes megabytes."""
    listed: list[Opened] = []
    for dataset in datasets:
        if listed and (first := listed[0].about.get("tokenizer")) and dataset.about.get("tokenizer") == first:
            dataset.about["tokenizer"] = first
        listed.append(dataset)
    return listed


def arranged(dataset: Opened, objective: Objective, recipe: Recipe) -> AnyDataset:
    """Cut Megatron's files into the objective's examples; any other dataset already is."""
    if not isinstance(dataset, MegatronFiles):
        return dataset
    return MegatronDataset(dataset, objective.dataset.arrange(dataset, recipe), len(recipe.tokenizer))


def settle_data_config(settings: Settings, datasets: Sequence[Opened]) -> DataConfig:
    """Return the data settings, of which the datasets fix those that decided how they were cut."""
    _check_distinct(datasets)
    cut = [dataset for dataset in datasets if not isinstance(dataset, MegatronFiles)]
    cut.sort(key=lambda dataset: isinstance(dataset, LegacyDataset))  # Ours say how the original's are to be read.
    configs = [_settle_with(settings, dataset) for dataset in cut] or [settings.build(DataConfig)]
    for dataset, own in zip(cut, configs, strict=False):
        for name in _SHARED_BY_A_MIXTURE:
            if (theirs := getattr(own, name)) != (first := getattr(configs[0], name)):
                raise InputError(f"{dataset.path}: was made with {name} {theirs}, but {cut[0].path} with {first}")
        for name, stored in dataset.about.get("settings", {}).items():
            if name not in _FIXED and settings.source_of(name) is Source.DATASET and stored != settings[name]:
                logger.warning("%s: its %s %s gives way to that of %s", dataset.path, name, stored, cut[0].path)
    if len(cut) == len(datasets) or configs[0].data_processor != "ict":
        settings.mark_needless(["titles_data_path"], "only ict on Megatron's files reads it")
    return configs[0]


def _check_distinct(datasets: Sequence[Opened]) -> None:
    seen = set()
    for dataset in datasets:
        if (path := dataset.path.resolve()) in seen:
            raise InputError(f"{dataset.path}: is named twice; --dataset_weights gives a dataset a larger share")
        seen.add(path)


def _settle_with(settings: Settings, dataset: AnyDataset) -> DataConfig:
    if isinstance(dataset, LegacyDataset):
        fixed = _deduce_settings(settings, dataset)
    else:
        settings.add(Source.DATASET, dataset.about["settings"], dataset.path)
        share = dataset.about["settings"].get("mask_prob", DataConfig.mask_prob)
        if share not in (DataConfig.mask_prob, settings["mask_prob"]):
            logger.warning("%s overrides the %s of %s", settings.describe("mask_prob"), share, dataset.path)
        fixed = {name: value for name, value in dataset.about["settings"].items() if name in _FIXED}
    for name, value in fixed.items():
        if settings[name] != value:
            origin = f"was made with {name} {value}"
            if settings.is_typed(name):
                raise InputError(f"{dataset.path}: {origin}, but the command has {settings.describe(name)}")
            settings.mark_needless([name], f"{dataset.path} {origin}")
    settings.note_decided(fixed)
    return settings.build(DataConfig, **fixed)


def _deduce_settings(settings: Settings, dataset: LegacyDataset) -> dict[str, object]:
    loader = str2objective[settings["data_processor"]].dataloader
    if dataset.shape not in loader.record_shapes:
        fitting = [name for name, one in str2objective.items() if dataset.shape in one.dataloader.record_shapes]
        hint = f"; they fit {', '.join(fitting)}" if fitting else ""
        raise InputError(f"{dataset.path}: its records do not fit {settings.describe('data_processor')}{hint}")
    rows = [field for field, letter in zip(dataset.record(0), dataset.shape, strict=True) if letter == "X"]
    lengths = [len(ids) + padding for ids, padding in rows]
    fixed: dict[str, object] = {"seq_length": lengths[0] - loader.record_surplus} if lengths else {}
    if len(lengths) > 1 and not settings.is_given("tgt_seq_length"):
        fixed["tgt_seq_length"] = lengths[1] - 1
    settled = ["full_sentences", "isolate_documents", "sentence_selection_strategy", "short_seq_prob", "tgt_seq_length"]
    settled += MASKING_SETTINGS if "Y" in dataset.shape else ()
    settings.mark_needless(settled, f"the original settled that when it wrote {dataset.path}")
    return fixed


def labels_in(datasets: Sequence[AnyDataset]) -> LabelSet:
    """Return the labels that the datasets use."""
    seen: list[str] = []
    for dataset in datasets:
        seen += map(str, dataset.numbers) if isinstance(dataset, LegacyDataset) else dataset.about.get("labels", [])
    return collect_labels(named(datasets), seen)


def as_classes(datasets: Sequence[AnyDataset], labels: LabelSet, labels_num: int | None) -> LabelSet:
    """Return a head's classes for the datasets' `labels`. Ids below `labels_num` stay so, even if some never occur."""
    if labels_num is None or labels_num == len(labels):
        return labels
    if (numbered := labels.placed_in(LabelSet.numbered(labels_num))) is None:
        raise InputError(f"{named(datasets)}: has {len(labels)} labels ({labels}), but labels_num is {labels_num}")
    return numbered


def named(datasets: Sequence[AnyDataset]) -> str:
    """Spell the datasets' paths for a message."""
    return " ".join(str(dataset.path) for dataset in datasets)


def fingerprint(loaders: Sequence[CorpusLoader]) -> str:
    """Return a short hash of the loaders' datasets in their order, which a resumed run must find unchanged."""
    joined = "".join(loader.fingerprint for loader in loaders)
    return (joined if len(loaders) == 1 else hashlib.sha256(joined.encode()).hexdigest())[:16]


def split_datasets(
    datasets: Mapping[str, Sequence[AnyDataset]], config: PretrainConfig, least: int
) -> dict[str, list[Part]]:
    """Return each dataset's part of each split. `datasets` has `train`, and `valid` if that has files of its own."""
    train = datasets["train"]
    each = [_split(dataset, config, least) for dataset in train]
    if not any(each):
        counts = " and ".join(str(dataset.documents_num) for dataset in train)
        raise InputError(f"{named(train)}: {counts} documents are too few for the split {config.shares}")
    for dataset, own in zip(train, each, strict=True):
        if not own and dataset.documents_num < least:
            raise InputError(f"{dataset.path}: is one single document, but this objective needs {least}")
        if not own:  # The last shard of a corpus may be tiny.
            logger.warning("%s: has too few documents to split, so all of it is trained on", dataset.path)
            own["train"] = Part.whole(dataset)
    parts = {
        split: [own.get(split, Part(dataset, range(0))) for dataset, own in zip(train, each, strict=True)]
        for split in dict.fromkeys(chain.from_iterable(each))
    }
    if "valid" in datasets:
        _check_distinct(datasets["valid"])
        for dataset in datasets["valid"]:
            _check_same_kind(train[0], dataset)
        parts["valid"] = list(map(Part.whole, datasets["valid"]))
    return parts


def _split(dataset: AnyDataset, config: PretrainConfig, least: int) -> dict[str, Part]:
    """Return no parts if that would leave fewer than `least` documents for training."""
    own_valid = dataset.about.get("held_out_documents", 0)  # A folder's val/.
    shares = config.shares if config.split or not own_valid else (1, 0, 0)
    ranges = split_documents(dataset.documents_num - own_valid, shares)
    if own_valid and "valid" in ranges:
        raise InputError(f"{dataset.path}: has validation images of its own, so --split {config.split} must give none")
    if len(ranges["train"]) < least:
        return {}
    if len(ranges) > 1 and isinstance(dataset, LegacyDataset):
        logger.warning("%s: is split by record, so --dup_factor's copies of a text may be on both sides", dataset.path)
    if len(ranges) > 1 and isinstance(dataset, Dataset) and config.hold_out == "spread":
        dataset = spread_splits(dataset, *(len(ranges.get(split, ())) for split in _SPLITS))
    if own_valid:
        ranges["valid"] = range(dataset.documents_num - own_valid, dataset.documents_num)
    return {split: Part(dataset, documents) for split, documents in ranges.items()}


def build_loaders(parts: Sequence[Part], split: str, objective: Objective, recipe: Recipe) -> list[CorpusLoader]:
    """Build the loader of each part of a split, and try its first examples."""
    loaders = [
        _build_loader(part, split, objective, dataclasses.replace(recipe, dataset_number=number))
        for number, part in enumerate(parts)
    ]
    fault = f"the {split} split is too short for one row of seq_length tokens, or has no usable example"
    if not any(map(len, loaders)):
        raise InputError(f"{named([part.dataset for part in parts])}: {fault}")
    for loader in loaders:
        if len(loader):
            loader.batch([Draw(0, index) for index in range(min(len(loader), _PROBED_EXAMPLES))], 0)  # Fails early.
            message = "%s: %d %s examples from %d documents"
            logger.info(message, loader.dataset.path, len(loader), split, loader.documents_num)
        elif loader.documents_num:
            logger.warning("%s: %s", loader.dataset.path, fault)
    return loaders


def _build_loader(part: Part, split: str, objective: Objective, recipe: Recipe) -> CorpusLoader:
    source = part.dataset
    _check_ids(source, recipe)
    if isinstance(source, LegacyDataset) and source.shape not in objective.dataloader.record_shapes:
        raise InputError(f"{source.path}: its records do not fit data_processor {recipe.config.data_processor}")
    own = {name: value for name, value in source.about.get("settings", {}).items() if name in _FIXED}
    if split != "train":  # So that losses compare across runs.
        own["mask_prob"] = DataConfig.mask_prob
    config = dataclasses.replace(recipe.config, **own)
    loader = objective.dataloader(*part, dataclasses.replace(recipe, config=config, training=split == "train"))
    if recipe.labels is not None:  # An unknown label must not show only in the middle of the run.
        for label in source.about.get("labels", []):
            label_number(loader, label)
    return loader


def mixed(loaders: Sequence[CorpusLoader]) -> DataLoader:
    """Return the one loader of a split."""
    if len(loaders) == 1:
        return loaders[0]
    return MixedLoader(dict(zip(source_names([loader.dataset.path for loader in loaders]), loaders, strict=True)))


def split_documents(count: int, shares: tuple[float, float, float]) -> dict[str, range]:
    """Cut into consecutive ranges. A split with any share gets a document, and training gets the rest."""
    held_out = [max(1, round(count * share / sum(shares))) if share else 0 for share in shares[1:]]
    edges = accumulate([count - sum(held_out), *held_out], initial=0)
    splits = zip(_SPLITS, shares, pairwise(edges), strict=True)
    return {split: range(*edge) for split, share, edge in splits if share}


def _check_same_kind(train: AnyDataset, valid: AnyDataset) -> None:
    kinds = [dataset.about.get("settings", {}).get("data_processor") for dataset in (train, valid)]
    if None not in kinds and kinds[0] != kinds[1]:
        raise InputError(f"{valid.path}: was made with data_processor {kinds[1]}, but {train.path} with {kinds[0]}")


def _check_ids(dataset: AnyDataset, recipe: Recipe) -> None:
    """Refuse ids that the model has no rows for. Of the original's files, nothing else can be checked."""
    if isinstance(dataset, Dataset) and isinstance(recipe.tokenizer, TrimmedTokenizer):
        for start in range(0, len(dataset.tokens), _SCANNED_TOKENS):
            ids = dataset.tokens.read(start, min(start + _SCANNED_TOKENS, len(dataset.tokens)))
            try:
                recipe.tokenizer.check_ids(ids[ids >= len(recipe.tokenizer)].tolist())
            except InputError as error:
                raise InputError(f"{dataset.path}: does not fit {error}") from error
    if isinstance(dataset, LegacyDataset):
        for largest, tokenizer in zip(dataset.largest_ids, (recipe.tokenizer, recipe.tgt_tokenizer), strict=True):
            if largest >= len(tokenizer):
                raise InputError(
                    f"{dataset.path}: has the id {largest}, but {tokenizer.source} has {len(tokenizer)} tokens"
                )
