"""What a stored file holds, in a few lines."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint import read_checkpoint
from tencentpretrain.checkpoint.state import STATE_FILE, read_state
from tencentpretrain.config import ModelConfig, TokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import InfoConfig
from tencentpretrain.data.legacy import LegacyDataset
from tencentpretrain.data.megatron import MegatronFiles, find_pair
from tencentpretrain.data.store import DATASET, Dataset
from tencentpretrain.errors import InputError
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.files.text import check_file
from tencentpretrain.objectives import str2objective
from tencentpretrain.retrieval.index import INDEX, Index
from tencentpretrain.tokenizers import Tokenizer, load_tokenizer, restore_tokenizer

Facts = Iterator[tuple[str, Any]]

_LONGEST_LINE = 400
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9c"


def describe(settings: Settings) -> None:
    """Print what the file holds, one fact on each line."""
    for name, value in _facts(settings.build(InfoConfig), settings):
        text = _spelled(value)
        if name.startswith("example"):
            text = text[:_LONGEST_LINE] + "..." if len(text) > _LONGEST_LINE else text
            text = text.replace("\\", "\\\\")  # So that a backslash and an n differ from a line end.
        print(f"{name}: {_escaped(text)}")
    settings.log_needless()


def _facts(config: InfoConfig, settings: Settings) -> Facts:
    path, head = Path(config.path), b""
    if not (pair := find_pair(config.path)) and not path.is_dir() and not is_huggingface(config.path):
        with check_file(path).open("rb") as file:
            head = file.read(16)
    given = load_tokenizer(TokenizerConfig(vocab_path=config.vocab_path)) if config.vocab_path else None
    if pair:
        return _megatron(MegatronFiles(pair, None), given, config.examples_num)
    is_safetensors = path.suffix == ".safetensors"
    if head.startswith(b"\x80") and not head.startswith(_OLD_TORCH_MAGIC) and not is_safetensors:
        return _legacy(LegacyDataset(path), given, config.examples_num)
    settings.mark_needless(["vocab_path"], "only the original's and Megatron's datasets need one")
    if head.startswith(DATASET.magic):
        return _dataset(Dataset(path), config.examples_num)
    if head.startswith(INDEX.magic):
        return _index(Index(config.path), config.examples_num)
    settings.mark_needless(["examples_num"], "the file has no examples")
    if path.name == STATE_FILE or (path / STATE_FILE).is_file():
        return _state(path if path.is_dir() else path.parent)
    if path.is_file() and not head.startswith((b"PK", _OLD_TORCH_MAGIC)) and not is_safetensors:
        raise InputError(f"{path}: is no dataset, checkpoint, resume state or index")
    return _checkpoint(config.path)


def _dataset(dataset: Dataset, shown: int) -> Facts:
    about, examples = dataset.about, len(dataset.examples) - 1
    yield from {"kind": "dataset", "documents": dataset.documents_num, "stored examples": examples}.items()
    yield "tokens", len(dataset.tokens)
    yield from _about(about, dataset.path)
    source = restore_tokenizer(about["tokenizer"], dataset.path)
    target = restore_tokenizer(about["tgt_tokenizer"], dataset.path) if about.get("tgt_tokenizer") else source
    objective = str2objective.get(processor := about["settings"]["data_processor"])
    for number in range(min(shown, examples)):
        items, parts = dataset.example(number), []
        if objective and objective.dataset.format.has_media:
            parts.append(bytes(items.pop(0).tolist()).decode(errors="replace"))
        if about.get("labels"):
            parts.append(about["labels"][items.pop()[0]])
        elif processor == "s2t":
            parts.append(f"{items.pop()[0]} ms")
        parts += [(target if at else source).decode(item.tolist()) for at, item in enumerate(items)]
        yield f"example {number}", " | ".join(parts)


def _legacy(dataset: LegacyDataset, tokenizer: Tokenizer | None, shown: int) -> Facts:
    yield from {"kind": "dataset of the original", "examples": dataset.documents_num}.items()
    yield "largest id", max(dataset.largest_ids)
    for number in range(min(shown, dataset.documents_num)):
        fields = zip(dataset.shape, dataset.record(number), strict=True)
        parts = (_decoded(field[0], tokenizer) if letter == "X" else str(field) for letter, field in fields)
        yield f"example {number}", " | ".join(parts)


def _megatron(files: MegatronFiles, tokenizer: Tokenizer | None, shown: int) -> Facts:
    yield from {"kind": "Megatron's dataset", "documents": files.documents_num, "items": len(files.text.sizes)}.items()
    yield "tokens", int(files.text.sizes.sum())
    for number in range(min(shown, len(files.text.sizes))):
        yield f"example {number}", _decoded(files.text.read(number, 0, _LONGEST_LINE).tolist(), tokenizer)


def _index(index: Index, shown: int) -> Facts:
    yield from {"kind": "retrieval index", "passages": len(index), "width": index.width}.items()
    yield "documents", len(index.document_ends) - 1
    yield from {"search": "FAISS" if index.has_faiss else "exact", "model": index.about["model_path"]}.items()
    if "terms" in index.about:
        yield "language", index.about["terms"]["language"]
    for row in range(min(shown, len(index))):
        yield f"example {row}", " | ".join(index.passage(row)[:3])


def _state(folder: Path) -> Facts:
    state = read_state(folder)
    state.check_files()
    progress = state.progress
    yield "kind", f"resume state of {'a finished' if progress.finished else 'an unfinished'} run"
    yield from {"updates": progress.updates, "tokens": progress.tokens, "seconds": round(progress.seconds)}.items()
    lengths = ("total_steps", "epochs_num", "batch_size", "accumulation_steps", "optimizer", "learning_rate")
    yield "run", {name: state.settings[name] for name in lengths if name in state.settings}
    yield from _about({**state.about, "config": state.settings}, folder)
    for split, row in {row["split"]: row for row in map(json.loads, progress.rows)}.items():
        yield f"last {split}", {name: float(f"{value:.4g}") for name, value in row.items() if isinstance(value, float)}


def _checkpoint(path: str) -> Facts:
    checkpoint = read_checkpoint(path)
    if checkpoint.is_adapter:
        yield "kind", "LoRA adapter"
    else:
        yield "kind", "checkpoint" if checkpoint.about else "checkpoint of the original"
    distinct = {tensor.data_ptr(): name for name, tensor in reversed(list(checkpoint.tensors.items()))}.values()
    parts: Counter[str] = Counter()
    for name in reversed(distinct):
        parts[name.partition(".")[0]] += checkpoint.tensors[name].numel()
    yield from {"parameters": parts.total(), "by part": dict(parts)}.items()
    yield from _about(checkpoint.about, path)


def _about(about: Mapping[str, Any], source: object) -> Facts:
    keys = ("data_processor", "pretrained_lengths", "task", "settings", "labels", "base")
    yield from ((key, about[key]) for key in keys if about.get(key))
    for key in ("tokenizer", "tgt_tokenizer"):
        if about.get(key):
            tokenizer = restore_tokenizer(about[key], source)
            yield key, f"{tokenizer.spec.kind}, {len(tokenizer):,} tokens"
    if config := about.get("config"):
        defaults = {name: json.dumps(option.default) for name, option in options_of(ModelConfig).items()}
        changed = (name for name in defaults if name in config and json.dumps(config[name]) != defaults[name])
        yield "config, besides defaults", {name: config[name] for name in changed}


def _decoded(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    if not all(0 <= number < len(tokenizer) for number in ids):
        raise InputError(f"{tokenizer.source}: has {len(tokenizer)} tokens, too few for this dataset")
    return tokenizer.decode(ids)


def _spelled(value: Any) -> str:
    if type(value) is int:
        return f"{value:,}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    """Write line ends and whatever else is invisible as Python does. So no file steers the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
