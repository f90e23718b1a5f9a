"""convert_to_onnx.py: a folder with a graph, which is checked first, and with what prepares and names its data."""

import dataclasses
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tencentpretrain.checkpoint.huggingface.fitting import export_fault
from tencentpretrain.checkpoint.huggingface.preprocessing import PREPROCESSOR_FILE
from tencentpretrain.checkpoint.huggingface.writing import MARK, write_model
from tencentpretrain.config import groups
from tencentpretrain.config.options import merged_options
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import OnnxConfig
from tencentpretrain.errors import Failure, InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output, discard, write_atomically
from tencentpretrain.files.json_text import read_object, read_optional_object
from tencentpretrain.loading.source import ModelSource
from tencentpretrain.retrieval.towers import Towers
from tencentpretrain.runtime.logs import quiet
from tencentpretrain.serving import graph, probes
from tencentpretrain.tokenizers.export import TOKENIZER_FILES
from tencentpretrain.tools.convert import exported_model

logger = logging.getLogger(__name__)

_GRAPH, _LABELS, _PROMPTS = "model.onnx", "labels.json", "config_sentence_transformers.json"
_FILES = (*TOKENIZER_FILES, PREPROCESSOR_FILE, _LABELS, _PROMPTS, "config.json", _GRAPH + graph.WEIGHTS_SUFFIX, _GRAPH)
_OUTPUTS = {"classifier": ["logits"], "cls": ["logits"], "ner": ["logits"], "cmrc": ["start_logits", "end_logits"]}
_TOLERANCE = 1e-4
_LARGE_INT8_ERROR = 0.25


def convert_to_onnx(settings: Settings) -> None:
    """Write the folder, unless the graph's outputs differ from ours."""
    config = settings.build(OnnxConfig)
    folder = Path(config.output_model_path)
    _check_folder(folder)
    for name in ("onnx", "onnxscript", "onnxruntime"):  # A missing one should show before a large model is read.
        graph.library(name)
    source = ModelSource.trained(settings, "input_model_path")
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch)
        architecture, outputs, batches = _export(source, made)
        with ledger.own_files():
            try:
                graph.write_graph(made / _GRAPH, made, architecture, batches[0].inputs, outputs)
            except InputError as error:
                raise InputError(f"{source.stored[0]}: {error}") from error
        difference, size = _largest_difference(made / _GRAPH, batches)
        if not difference <= _TOLERANCE * max(1, size):
            raise Failure(f"{source.stored[0]}: its graph is off by {difference:.2g}, so nothing is written")
        logger.info("On %d batches, onnxruntime gives our outputs within %.1e", len(batches), difference)
        if config.int8:
            _quantize(made, batches)
        _publish(made, folder)
    logger.info("Wrote %s, from %s to %s", folder / _GRAPH, ", ".join(batches[0].inputs), ", ".join(outputs))


def _check_folder(folder: Path) -> None:
    check_output(folder / _GRAPH, create=False)
    with ledger.own_files():
        stated = read_optional_object(folder / "config.json")
    is_earlier_export = (folder / _GRAPH).is_file() and MARK in stated and not any(folder.glob("*.safetensors"))
    if not is_earlier_export and (taken := [name for name in _FILES if (folder / name).exists()]):
        raise InputError(f"{folder} holds files of another model ({taken[0]}); name a new folder")


def _export(source: ModelSource, folder: Path) -> tuple[str, list[str], list[probes.Probe]]:
    """Write the Hugging Face folder. Return its class, the names of the graph's outputs, and the probes."""
    settings, name = source.settings, source.stored[0]
    model, tokenizer, checkpoint = exported_model(source)
    about, config = checkpoint.about, model.config
    length = min(about.get("settings", {}).get("seq_length", config.max_seq_length), config.max_seq_length)
    outputs = _OUTPUTS.get(" ".join(config.target), [graph.VECTORS])
    if graph.VECTORS in outputs:
        if not config.has_only_language_heads or config.input_kind != "text" or config.decoder:
            raise InputError(f"{name}: is no classifier, tagger, reader or model of sentence vectors")
        source.check_sentence_vectors()
        if "sentence" not in about and not settings.is_given("pooling"):
            raise InputError(f"{name}: has no task's head; fine-tune it, or ask for its vectors with --pooling")
        sentence = {"pooling": config.pooling, "normalize": False, "seq_length": length} | about.get("sentence", {})
        if not sentence.get("include_prompt", True):
            raise InputError(f"{name}: leaves its prompt out of the pooling, and a graph cannot tell where that ends")
        checkpoint, length = (
            dataclasses.replace(checkpoint, about=about | {"sentence": sentence}),
            sentence["seq_length"],
        )
        settings.mark_used(["pooling"])
    if fault := export_fault(config):
        raise InputError(f"{name}: {fault}")
    if tokenizer is None and not config.reads_only_patches:
        raise InputError(f"{name}: carries no tokenizer; name one with --vocab_path")
    settings.mark_needless(["precision"], "a graph is fp32, or int8")
    settings.log_needless()
    try:
        architecture = write_model(folder, model, tokenizer, checkpoint, "fp32")
        with ledger.own_files():
            _write_labels(folder)
            if tokenizer is None:
                return architecture, outputs, list(probes.image_probes(model))
            theirs = _their_tokenizer(folder, length)
        if graph.VECTORS in outputs:
            return architecture, outputs, list(probes.vector_probes(_towers(settings), theirs))
        has_pairs = "ner" not in config.target and "text_b" in (about.get("columns") or ["text_b"])
        return architecture, outputs, list(probes.text_probes(model, tokenizer, theirs, length, has_pairs))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _write_labels(folder: Path) -> None:
    if names := read_object(folder / "config.json").get("id2label"):
        (folder / _LABELS).write_text(json.dumps(list(names.values()), ensure_ascii=False, indent=2), "utf-8")


def _their_tokenizer(folder: Path, length: int) -> object:
    """With this limit, `truncation=True` cuts a text where we do."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(read_optional_object(path) | {"model_max_length": length}, indent=2))
    return graph.library("transformers").AutoTokenizer.from_pretrained(folder)


def _towers(settings: Settings) -> Towers:
    flags = {name: settings[name] for name in merged_options(groups.RETRIEVER) if settings.is_typed(name)}
    flags |= {"load_model_path": settings["input_model_path"], "precision": "fp32"}
    with quiet():
        return Towers(Settings(groups.RETRIEVER, flags), for_search=False)


def _quantize(folder: Path, batches: Sequence[probes.Probe]) -> None:
    graph.quantize(folder / _GRAPH, folder / "int8.onnx")
    (folder / "int8.onnx").replace(folder / _GRAPH)
    (folder / (_GRAPH + graph.WEIGHTS_SUFFIX)).unlink(missing_ok=True)
    difference, size = _largest_difference(folder / _GRAPH, batches)
    level = logging.INFO if difference <= _LARGE_INT8_ERROR * size else logging.WARNING
    logger.log(level, "In int8, outputs of up to %.2g move by up to %.2g; score it on your own data", size, difference)


def _largest_difference(path: Path, batches: Sequence[probes.Probe]) -> tuple[float, float]:
    """Return how far the graph is from our outputs, and how large those are."""
    session = graph.library("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    for inputs, expected in batches:
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for output, own in zip(map(torch.from_numpy, outputs), expected, strict=True):
            if output.dim() > own.dim():
                output = output[inputs["attention_mask"].bool()]
            if output.shape != own.shape:
                return torch.inf, 0
            ours.append(own.flatten())
            theirs.append(output.flatten())
    return (torch.cat(ours) - torch.cat(theirs)).abs().max().item(), torch.cat(ours).abs().max().item()


def _publish(made: Path, folder: Path) -> None:
    """The graph goes first and comes last, so that it never lies beside another model's files."""
    for name in reversed(_FILES):
        discard(folder / name)
    for name in _FILES:
        if (made / name).is_file():
            with (made / name).open("rb") as source, write_atomically(folder / name) as copy:
                shutil.copyfileobj(source, copy)
