"""Split heads, feed-forward units and the vocabulary over the tensor axis (Shoeybi et al. 2019)."""

import functools
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tencentpretrain.encoders.transformer import TransformerEncoder
from tencentpretrain.engines.mesh.parts import Splits
from tencentpretrain.layers.attention import Attention
from tencentpretrain.layers.feed_forward import FeedForward
from tencentpretrain.model import Model


def split_layers(model: Model, mesh: DeviceMesh) -> None:
    """Give those layers DTensors for weights, which unties them. Between blocks, states stay whole on every rank."""

    def apply(style: ParallelStyle, *modules: nn.Module | None) -> None:
        for module in filter(None, modules):
            parallelize_module(module, mesh, style, src_data_rank=None)

    splits = Splits.of(model, mesh.size())
    apply(ColwiseParallel(), *splits.by_output)
    apply(RowwiseParallel(), *splits.by_input)
    apply(RowwiseParallel(input_layouts=Replicate()), *splits.word_tables)
    apply(ColwiseParallel(output_layouts=Replicate()), *splits.vocabulary_layers)
    for table in splits.word_tables:
        # Its vectors are still arriving, and a compiled layer that takes such a tensor gives it a wrong gradient.
        table.register_forward_hook(lambda module, inputs, vectors: vectors.clone())
    for module in model.modules():
        if isinstance(module, Attention | FeedForward):
            module.register_forward_pre_hook(functools.partial(_as_one_input, mesh))
        if isinstance(module, Attention):  # All heads share these gains, so their gradients add up over the ranks.
            over_heads = SequenceParallel(sequence_dim=1, use_local_output=True)
            apply(over_heads, module.query_layer_norm, module.key_layer_norm)
        if isinstance(module, TransformerEncoder):
            share = module.config.require("heads_num") // mesh.size()
            module.own_heads = slice(share * mesh.get_local_rank(), share * (mesh.get_local_rank() + 1))


def _as_one_input(mesh: DeviceMesh, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The projections' gradients are then added up before they cross the ranks, and so cross once."""
    return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False), *inputs[1:]
