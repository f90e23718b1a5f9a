"""Tensors that the ranks wrote in shares, a file each, and that any other set of ranks can read.

torch.distributed.checkpoint plans who writes and reads which piece. The storage is ours, because its own keeps the
index in a pickle, which could run code, and has no checksums.
"""

import mmap
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from tencentpretrain.checkpoint.torch_file import read_torch_file
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import blaming_the_disk
from tencentpretrain.runtime import distributed

FILE_NAMES = re.compile(r"(?:weights|optimizer)-\d+-[0-9a-f]{8}\.pt")


class Piece(TypedDict):
    """A box within a tensor, which its file holds under the tensor's name."""

    file: str
    offsets: list[int]
    sizes: list[int]


class Entry(TypedDict):
    """What an index says of one tensor."""

    shape: list[int]
    dtype: torch.dtype
    pieces: list[Piece]


class Shares(NamedTuple):
    """An index of tensors by name. A file is checked and mapped when a piece in it is first needed."""

    folder: Path
    entries: Mapping[str, Entry]
    opened: dict[str, Mapping[str, Tensor]]

    @classmethod
    def write(cls, folder: Path, part: str, tensors: Mapping[str, Tensor], group: Any) -> "Shares":
        """Write this rank's share of all ranks' tensors, which are on the host. Of copies, only one is written."""
        from tencentpretrain.checkpoint.share_storage import save

        path = folder / f"{part}-{distributed.rank()}-{secrets.token_hex(4)}.pt"
        return cls(folder, save(path, tensors, group), {})

    @classmethod
    def of_whole(cls, folder: Path, file: str, tensors: Mapping[str, Tensor]) -> "Shares":
        """Index tensors that have been read whole from one file."""
        entries: dict[str, Entry] = {}
        for name, tensor in tensors.items():
            piece = Piece(file=file, offsets=[0] * tensor.dim(), sizes=list(tensor.shape))
            entries[name] = Entry(shape=list(tensor.shape), dtype=tensor.dtype, pieces=[piece])
        return cls(folder, entries, {file: tensors})

    @property
    def files(self) -> set[str]:
        """The names of the files that hold the pieces."""
        return {piece["file"] for entry in self.entries.values() for piece in entry["pieces"]}

    def outline(self, name: str) -> Tensor:
        """Return a tensor of that name's shape and type, without values."""
        return torch.empty(self.entries[name]["shape"], dtype=self.entries[name]["dtype"], device="meta")

    def fill(self, name: str, tensor: Tensor) -> Tensor:
        """Read into a tensor, or into this rank's share of a DTensor, and return it. No other rank takes part."""
        from tencentpretrain.checkpoint.share_storage import load

        load(name, tensor.detach(), self.entries[name], lambda file: self.open(file)[name])
        return tensor

    def read(self, name: str) -> Tensor:
        """Return a whole tensor on the host."""
        return self.fill(name, torch.empty_like(self.outline(name), device="cpu"))

    def spool(self, names: list[str]) -> dict[str, Tensor]:
        """Return whole tensors that lie in a nameless file, since together they may not fit the memory."""
        starts = []
        with blaming_the_disk(self.folder), tempfile.TemporaryFile(dir=self.folder) as file:
            for name in names:
                starts.append(file.tell())
                file.write(self.read(name).flatten().view(torch.uint8).numpy().data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0)
        tensors = {}
        for name, start in zip(names, starts, strict=True):
            outline = self.outline(name)
            values = torch.frombuffer(mapped, dtype=outline.dtype, count=outline.numel(), offset=start)
            tensors[name] = values.view(outline.shape)
        return tensors

    def open(self, file: str) -> Mapping[str, Tensor]:
        """Return the pieces in one file, or refuse it as damaged."""
        if file not in self.opened:
            if not (path := self.folder / file).exists():
                raise InputError(f"{path}: is missing from the state; copy all of the folder, while no run saves to it")
            with ledger.own_files():  # Whoever read the index has said whether these are inputs.
                self.opened[file] = read_torch_file(path, "resume state")
        return self.opened[file]


def share_files(folder: Path) -> list[Path]:
    """List the shares in a folder, whichever save they belong to."""
    return sorted(path for path in folder.glob("*.pt") if FILE_NAMES.fullmatch(path.name))
