"""Turn a Hugging Face folder into an ONNX graph. transformers is the model, and torch the exporter."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tencentpretrain.errors import InputError, import_extra

VECTORS = "sentence_embedding"
WEIGHTS_SUFFIX = ".data"
_OPSET = 18
_MOST_BYTES_IN_ONE_FILE = 1_900_000_000  # Protocol buffers end at 2 GiB.


def library(name: str) -> Any:
    """Import one of the extra's libraries."""
    return import_extra(name, "onnx", "convert_to_onnx")


class _Positional(nn.Module):
    """Takes and gives plain tensors, as a graph does."""

    def __init__(self, model: nn.Module, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._inputs, self._outputs = model, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._inputs, tensors, strict=True))
        results = self.model(named) if VECTORS in self._outputs else self.model(**named)
        return tuple(results[name] for name in self._outputs)


def write_graph(path: Path, folder: Path, architecture: str, sample: dict[str, Tensor], outputs: Sequence[str]) -> None:
    """Trace the folder's model on `sample`. The graph takes any batch size and, for text, any length."""
    with _without_chatter():
        model = _Positional(_load(folder, architecture, outputs), list(sample), outputs).eval()
        axes = {0: "batch"} if "pixel_values" in sample else {0: "batch", 1: "length"}
        names: dict[str, Any] = {"input_names": list(sample), "output_names": list(outputs)}
        try:
            program = torch.onnx.export(
                model,
                (*sample.values(),),
                dynamic_shapes=((axes,) * len(sample),),
                opset_version=_OPSET,
                verbose=False,
                **names,
            )
        except torch.onnx.errors.OnnxExporterError as error:
            cause = " ".join(str(error.__cause__ or error).split())[:200]
            raise InputError(f"torch cannot export transformers' {architecture}: {cause}") from error
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths.
        program.save(path, external_data=sum(one.nbytes for one in model.parameters()) > _MOST_BYTES_IN_ONE_FILE)


def quantize(source: Path, path: Path) -> None:
    """Store the weights of products and tables in 8 bits. Activations are scaled as the graph runs."""
    quantization, graph = library("onnxruntime.quantization"), library("onnx").load(source)
    del graph.graph.value_info[:]  # The quantizer transposes weights, and then trips over their recorded shapes.
    with _without_chatter():
        # Without reduce_range, a CPU that lacks VNNI overflows in the products.
        quantization.quantize_dynamic(graph, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True)


def _load(folder: Path, architecture: str, outputs: Sequence[str]) -> nn.Module:
    plain = {"attn_implementation": "eager", "dtype": torch.float32}
    if VECTORS in outputs:
        return library("sentence_transformers").SentenceTransformer(str(folder), device="cpu", model_kwargs=plain)
    model = getattr(library("transformers"), architecture).from_pretrained(folder, **plain)
    model.config.use_cache = False
    return model


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """The exporter warns of much that concerns no user, and the result is checked anyway."""
    bars, level = library("transformers").logging, logging.root.manager.disable
    had_bars = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    logging.root.addHandler(
        nowhere := logging.NullHandler()
    )  # Or the quantizer's log would install a handler for good.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.removeHandler(nowhere)
        if had_bars:
            bars.enable_progress_bar()
