"""Our files as a storage of torch.distributed.checkpoint. It is slow to import, so only saving and resuming do."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from tencentpretrain.checkpoint.torch_file import write_torch_file


def save(path: Path, tensors: Mapping[str, Tensor], group: Any) -> dict[str, Any]:
    """Write this rank's pieces to `path`, and return the index of all ranks' pieces."""
    writer, planner = _Writer(path), DefaultSavePlanner(flatten_state_dict=False)
    with _plain_errors():
        saved = state_dict_saver.save(
            dict(tensors), storage_writer=writer, planner=planner, process_group=group, no_dist=group is None
        )
    return saved.storage_data


def load(name: str, tensor: Tensor, entry: Mapping[str, Any], piece_in: Callable[[str], Tensor]) -> None:
    """Fill the tensor from those pieces of an index's entry that it overlaps. `piece_in` takes a file's name."""
    reader, planner = _Reader(name, entry, piece_in), DefaultLoadPlanner(flatten_state_dict=False)
    with _plain_errors():
        state_dict_loader.load({name: tensor}, storage_reader=reader, planner=planner, no_dist=True)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Every rank raises the first rank's own error, in place of a bundle of tracebacks."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except CheckpointException as bundle:
        error, _ = bundle.failures[min(bundle.failures)]
        raise error from None


class _Unplanned:
    """The hooks that a storage may leave idle."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_Unplanned, StorageWriter):
    def __init__(self, path: Path) -> None:
        self._path = path

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def write_data(self, plan: SavePlan, planner: Any) -> Future[list[WriteResult]]:
        pieces, results = {}, []
        for item in plan.items:
            piece = planner.resolve_data(item)
            if piece.numel():
                pieces[item.index.fqn] = piece
                place = {"file": self._path.name, "offsets": list(item.index.offset or ()), "sizes": list(piece.shape)}
                results.append(WriteResult(item.index, piece.nbytes, place))
        if pieces:
            write_torch_file(self._path, pieces)
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {
            name: {"shape": list(tensor.size), "dtype": tensor.properties.dtype, "pieces": []}
            for name, tensor in metadata.state_dict_metadata.items()
        }
        for own in results:
            for result in own:
                metadata.storage_data[result.index.fqn]["pieces"].append(result.storage_data)


class _Reader(_Unplanned, StorageReader):
    def __init__(self, name: str, entry: Mapping[str, Any], piece_in: Callable[[str], Tensor]) -> None:
        self._name, self._entry, self._piece_in = name, entry, piece_in

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        entry = self._entry
        chunks = [
            ChunkStorageMetadata(torch.Size(piece["offsets"]), torch.Size(piece["sizes"])) for piece in entry["pieces"]
        ]
        tensor = TensorStorageMetadata(TensorProperties(dtype=entry["dtype"]), torch.Size(entry["shape"]), chunks)
        return Metadata({self._name: tensor})

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            piece = self._piece_in(self._entry["pieces"][item.storage_index.index]["file"])
            box = (slice(start, start + size) for start, size in zip(item.storage_offsets, item.lengths, strict=True))
            planner.resolve_tensor(item).copy_(piece[tuple(box)])
        return _done(None)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
