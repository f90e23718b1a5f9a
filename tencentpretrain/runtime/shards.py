"""Tensors of which a rank holds only a share: torch's DTensor, and the parameters of ZeRO stage 3.

Both are told by their attributes, since importing either library would slow the start of every command.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tencentpretrain.runtime import distributed


def mesh_of(tensor: Tensor) -> Any:
    """Return the DeviceMesh over which a DTensor lies, or None for any other tensor."""
    return getattr(tensor, "device_mesh", None)


def is_sharded(parameter: Tensor) -> bool:
    """Whether the ranks must work together to use the parameter."""
    return hasattr(parameter, "ds_id") or mesh_of(parameter) is not None


def full_shape(parameter: Tensor) -> torch.Size:
    """Return the shape that the parameter has when it is whole."""
    return getattr(parameter, "ds_shape", parameter.shape)


@contextlib.contextmanager
def whole(parameter: Tensor) -> Iterator[Tensor]:
    """Let ZeRO gather the parameter, to read or to write. Every rank must ask, in the same order."""
    if not hasattr(parameter, "ds_id"):
        yield parameter
        return
    from deepspeed import zero

    with zero.GatheredParameters([parameter], modifier_rank=0):
        yield parameter


def local(tensor: Any) -> Tensor:
    """Return the values that this rank holds. Writing to them changes the tensor."""
    return tensor if mesh_of(tensor) is None else tensor.to_local()


def gathered(tensor: Any) -> Tensor:
    """Return all of a tensor's values. Every rank of its mesh must ask."""
    return tensor if mesh_of(tensor) is None else tensor.full_tensor()


def own_box(tensor: Any) -> tuple[slice, ...]:
    """Return where this rank's values lie in the whole tensor."""
    if mesh_of(tensor) is None:
        return ()
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def assign(parameter: Tensor, value: Tensor) -> None:
    """Give a parameter a whole value, of which each rank keeps its share."""
    with whole(parameter):
        if mesh_of(parameter) is None:
            parameter.copy_(value)
        else:
            local(parameter).copy_(value[own_box(parameter)])


def map_whole(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield this rank's share of `function` of each whole DTensor. The ranks of their mesh take one each in turn."""
    from torch.distributed.tensor import DTensor, Partial

    mesh = mesh_of(tensors[0])
    own_place = mesh.mesh.flatten().tolist().index(distributed.rank())
    for start in range(0, len(tensors), mesh.size()):
        turn, own = tensors[start : start + mesh.size()], None
        for place, tensor in enumerate(turn):
            value = gathered(tensor)
            if place == own_place:
                own = value
        result = None if own is None else function(own)
        for place, tensor in enumerate(turn):
            addend = result if result is not None and place == own_place else local(tensor).new_zeros(tensor.shape)
            yield DTensor.from_local(addend, mesh, [Partial()] * mesh.ndim).full_tensor()[own_box(tensor)]
