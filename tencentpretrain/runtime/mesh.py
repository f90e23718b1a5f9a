"""Arrange the ranks in a grid of pipeline x replicate x shard x tensor, with neighbours along the last axis."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tencentpretrain.config.parallel import MeshShape


class Grid:
    """This rank's place in the grid. All ranks must ask for each of its groups together, the first time."""

    def __init__(self, shape: MeshShape, device: torch.device) -> None:
        self.shape, self._device_type = shape, device.type
        self._ranks = torch.arange(shape.ranks).view(shape)
        self.stage, rest = divmod(dist.get_rank(), shape.data * shape.tensor)
        self.data_rank, self.tensor_rank = divmod(rest, shape.tensor)
        self._stage_groups: dict[tuple[int, ...], Any] = {}
        self.data_group = None  # That of all ranks.
        if 1 < shape.data < shape.ranks:
            self.data_group = _own_group(self._ranks.permute(0, 3, 1, 2).reshape(-1, shape.data))

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The grid as torch's engines take it."""
        return init_device_mesh(self._device_type, tuple(self.shape), mesh_dim_names=MeshShape._fields)

    def group_of_stages(self, stages: tuple[int, ...]) -> Any:
        """Return the ranks that have this one's place in each of these stages, or None if it is in another."""
        if stages not in self._stage_groups:
            self._stage_groups[stages] = _own_group(self._ranks[list(stages)].flatten(1).T)
        return self._stage_groups[stages]


_current: Grid | None = None
# Each group has threads and sockets, so runs in one process group share them.
_grids: weakref.WeakKeyDictionary[Any, dict[MeshShape, Grid]] = weakref.WeakKeyDictionary()


def current_grid() -> Grid | None:
    """Return the grid of the running command, if it has a process group."""
    return _current


@contextlib.contextmanager
def arranged(shape: MeshShape, device: torch.device) -> Iterator[None]:
    """Stand in a grid of this shape for the duration."""
    global _current
    known = _grids.setdefault(dist.group.WORLD, {})
    if shape not in known:
        known[shape] = Grid(shape, device)
    _current = known[shape]
    try:
        yield
    finally:
        _current = None


def _own_group(lines: Tensor) -> Any:
    return dist.new_subgroups_by_enumeration(lines.tolist())[0]
