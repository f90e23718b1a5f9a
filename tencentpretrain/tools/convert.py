"""Tools that turn checkpoints into other checkpoints."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tencentpretrain.checkpoint import Checkpoint, read_checkpoint
from tencentpretrain.checkpoint.adapters import read_with_adapter, with_adapter
from tencentpretrain.checkpoint.gguf_file import import_gguf, write_gguf
from tencentpretrain.checkpoint.huggingface.fitting import exported_part
from tencentpretrain.checkpoint.huggingface.writing import write_model
from tencentpretrain.checkpoint.keys import DENSE, list_names
from tencentpretrain.checkpoint.peft import is_peft
from tencentpretrain.checkpoint.weights import write_checkpoint, write_shards
from tencentpretrain.config import ModelConfig, TokenizerConfig
from tencentpretrain.config.options import options_of
from tencentpretrain.config.settings import Settings, Source
from tencentpretrain.config.tools import (
    AverageConfig,
    BlocksConfig,
    ConvertConfig,
    ExportConfig,
    GgufConfig,
    MergeConfig,
)
from tencentpretrain.errors import InputError
from tencentpretrain.files.atomic import check_output
from tencentpretrain.files.hub import is_huggingface
from tencentpretrain.loading.model_config import settle_model_config
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.loading.tokenizer import choose_tokenizer, no_text_tokenizer
from tencentpretrain.loading.towers import choose_towers
from tencentpretrain.loading.weights import trained_model
from tencentpretrain.model import Model
from tencentpretrain.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_WEIGHTS_PER_BLOCK = 500_000_000
_CLASS_LAYERS = ("output_layer_2.weight", "target.cls.linear_2.weight", "output_layer.weight")


def copy_checkpoint(settings: Settings) -> None:
    """Read a model and write it again, which converts one from Hugging Face or with UER-py's names."""
    config = settings.build(ConvertConfig)
    settings.log_needless()
    if is_peft(config.input_model_path):
        checkpoint = read_with_adapter(config.input_model_path, None, finds_base=True)[1]
        assert checkpoint is not None
    else:
        checkpoint = read_checkpoint(config.input_model_path)
    write_checkpoint(config.output_model_path, checkpoint.tensors, checkpoint.about)
    logger.info("Wrote %s", config.output_model_path)


def convert_from_huggingface(settings: Settings) -> None:
    """Save a Hugging Face model as a checkpoint, and refuse any other input."""
    path = settings.build(ConvertConfig).input_model_path
    if not is_huggingface(path) and not is_peft(path):
        raise InputError(f"{path}: is neither hf:NAME nor a folder with the config.json of a Hugging Face model")
    copy_checkpoint(settings)


def convert_to_huggingface(settings: Settings) -> None:
    """Save a checkpoint as a folder for transformers or, if it is a retriever, for sentence-transformers."""
    config = settings.build(ExportConfig)
    folder = Path(config.output_model_path)
    check_output(folder / "config.json", create=False)
    source = ModelSource.trained(settings, "input_model_path")
    model, tokenizer, checkpoint = exported_model(source)
    settings.mark_needless(["precision"], "--dtype sets the type of the weights")
    settings.log_needless()
    try:
        architecture = write_model(folder, model, tokenizer, checkpoint, config.dtype)
    except InputError as error:
        raise InputError(f"{checkpoint.path}: {error}") from error
    logger.info("Wrote %s, a %s", folder, architecture)


def convert_to_gguf(settings: Settings) -> None:
    """Save a causal language model and its tokenizer as one GGUF file."""
    config = settings.build(GgufConfig)
    path = Path(config.output_model_path)
    check_output(path, create=False)
    import_gguf()  # A missing extra should show before a large model is read.
    source = ModelSource.trained(settings, "input_model_path")
    if source.described.input_kind != "text":
        raise InputError(f"{source.stored[0]}: GGUF cannot hold the embedding {source.described.input_kind}")
    tokenizer = choose_tokenizer(settings, [source.stored])
    model, _, checkpoint = whole_model(source)
    settings.mark_needless(["precision"], "--dtype sets the type of the weights")
    settings.log_needless()
    try:
        layout = write_gguf(path, model, tokenizer, config.dtype)
    except InputError as error:
        raise InputError(f"{checkpoint.path}: {error}") from error
    logger.info("Wrote %s, a %s in %s", path, layout, config.dtype)


def exported_model(source: ModelSource) -> tuple[Model, Tokenizer | None, Checkpoint]:
    """Return what `write_model` takes: the whole model, or a retriever's tower."""
    is_retriever = source.described.encoder == "dual" and "clr" not in source.described.target
    return _shared_tower(source) if is_retriever else whole_model(source)


def whole_model(source: ModelSource) -> tuple[Model, Tokenizer | None, Checkpoint]:
    """Build the stored model with all its heads, and return it with its tokenizer and its file."""
    assert source.checkpoint is not None
    settings, checkpoint, tensors, described = source.settings, source.checkpoint, source.tensors, source.described
    decided: dict[str, Any] = {}
    if not source.about and not settings.is_typed("target"):
        decided["target"] = _stored_heads(checkpoint, described.target)
    if described.target == ("vector",):  # SimCSE's head becomes sentence-transformers' modules.
        decided["target"] = ()
    if not source.about and "ner" in described.target:
        logger.warning(
            "%s: the original trains a tagger without [CLS] and [SEP] and stores no tag names; give the export text "
            "with add_special_tokens=False, and put the names into its config.json as id2label",
            checkpoint.path,
        )
    if described.crf_target:
        raise InputError(f"{checkpoint.path}: no Hugging Face family has a CRF")
    if (head := next((tensors[name] for name in _CLASS_LAYERS if name in tensors), None)) is not None:
        decided["labels_num"] = len(head)
    tokenizer, flags = None, settings.build(TokenizerConfig)
    if described.reads_only_patches:
        config = settle_model_config(source, no_text_tokenizer(settings), **decided)
    elif "tokenizer" in source.about or flags.vocab_path or flags.spm_model_path:
        tokenizer = choose_tokenizer(settings, [source.stored])
        config = settle_model_config(source, tokenizer, **decided)
        if len(tensors.get("tgt_embedding.word.embedding.weight", ())) not in (0, config.vocab_size):
            raise InputError(f"{checkpoint.path}: no Hugging Face family has a tgt_vocab_size of its own")
    else:
        logger.warning("%s: carries no tokenizer, so none is exported; --vocab_path names one", checkpoint.path)
        table = next((one for name, one in tensors.items() if ".word.embedding" in name), ())
        config = settings.build(ModelConfig, **decided, vocab_size=len(table))
    if "sentence" in source.about and settings.is_given("pooling"):
        about = source.about | {"sentence": source.about["sentence"] | {"pooling": config.pooling}}
        checkpoint = dataclasses.replace(checkpoint, about=about)
    elif not {"classifier", "cls"} & set(config.target):
        settings.mark_needless(["pooling"], "the model has no head that pools")
    return trained_model(source, config), tokenizer, checkpoint


def _shared_tower(source: ModelSource) -> tuple[Model, Tokenizer | None, Checkpoint]:
    """Return a retriever's one tower, with what sentence-transformers must know to give the same vectors."""
    settings, path = source.settings, source.stored[0]
    tokenizer = choose_tokenizer(settings, [source.stored])
    config = settle_model_config(source, tokenizer, target=("ict",), **choose_towers(source))
    try:
        side = exported_part(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    both = trained_model(source, config)
    embedding, encoder = map(both.get_submodule, ("embedding.dual.embedding_0", "encoder.encoder_0"))
    tower = Model(side, embedding, encoder, None, None, {})
    sizes, acts = list(config.dense_sizes), list(config.dense_acts)
    layers = both.get_submodule("target.ict.dense").state_dict(prefix=f"{DENSE}.")
    if config.biencoder_projection_dim:
        layers |= both.get_submodule("target.ict.query_projection").state_dict(prefix=f"{DENSE}.{len(sizes)}.")
        sizes, acts = [*sizes, config.biencoder_projection_dim], [*acts, "linear"]
    sentence = source.about.get("sentence", {}) | {"dense_sizes": sizes, "dense_acts": acts}
    sentence |= {"pooling": side.pooling, "normalize": bool(config.retriever_temperature), "similarity": "dot"}
    sentence |= source.about.get("settings", {})
    return tower, tokenizer, Checkpoint(Path(str(path)), layers, source.inherited(config) | {"sentence": sentence})


def _stored_heads(checkpoint: Checkpoint, targets: Sequence[str]) -> tuple[str, ...]:
    """Find the heads in a file of the original, whose config names those of pre-training even after fine-tuning."""
    names = checkpoint.tensors
    if "output_layer_2.weight" in names:
        return ("classifier",)
    if "output_layer.weight" in names:
        raise InputError(f"{checkpoint.path}: say what its output_layer is, with --target ner or --target cmrc")
    return tuple(head for head in targets if any(name.startswith(f"target.{head}.") for name in names))


def convert_model_into_blocks(settings: Settings) -> None:
    """Write a checkpoint as a folder of shards."""
    config = settings.build(ConvertConfig)
    checkpoint = read_checkpoint(config.input_model_path)
    folder, limit = Path(config.output_model_path), settings.build(BlocksConfig).block_size * _WEIGHTS_PER_BLOCK
    logger.info("Wrote %s: %d shards", folder, write_shards(folder, checkpoint, limit))


def merge_lora(settings: Settings) -> None:
    """Fold a LoRA adapter into the weights of its base, and write the result."""
    config = settings.build(MergeConfig)
    base, adapter = read_with_adapter(config.load_model_path, config.lora_pretrained_model_path, finds_base=True)
    if adapter is None:
        raise InputError(f"{base.path}: is no LoRA adapter; name one here, or as --lora_pretrained_model_path")
    settings.add(Source.STORED, adapter.about.get("config", {}), adapter.path)
    settings.log_needless()
    alpha = settings.build(MergeConfig).lora_alpha  # Now the adapter's own, if it has one.
    merged = with_adapter(base, adapter, alpha)
    write_checkpoint(config.output_model_path, merged.tensors, merged.about)
    logger.info("Wrote %s", config.output_model_path)


def average_models(settings: Settings) -> None:
    """Write the mean of checkpoints that have one architecture and tokenizer."""
    config = settings.build(AverageConfig)
    first = read_checkpoint(config.model_list_path[0])
    sums = {name: tensor.double() for name, tensor in first.tensors.items()}
    for path in config.model_list_path[1:]:
        other = read_checkpoint(path)
        shapes = [{(name, tensor.shape) for name, tensor in one.tensors.items()} for one in (first, other)]
        differing = sorted({name for name, _ in shapes[0] ^ shapes[1]})
        differing += _disagreements(first.about, other.about)
        if differing:
            raise InputError(f"{first.path} and {path} differ in {list_names(differing)}")
        sums = {name: total + other.tensors[name] for name, total in sums.items()}
    means = {name: (total / len(config.model_list_path)).to(first.tensors[name].dtype) for name, total in sums.items()}
    write_checkpoint(config.output_model_path, means, first.about)
    logger.info("Wrote %s", config.output_model_path)


def _disagreements(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """List the differences that shapes do not show, such as the number of heads."""
    one, other = ({**about.get("config", {}), **about} for about in (first, second))
    free = {name for name, option in options_of(ModelConfig).items() if option.free_to_change}
    names = ("tokenizer", "labels", *first.get("config", {}).keys() - free)
    return sorted(name for name in names if name in one and name in other and one[name] != other[name])
