"""The devices that `train` uses, and how an update is spread over them."""

import math
from typing import NamedTuple

import torch

from tencentpretrain.budgeted.steps import Flags
from tencentpretrain.config.parallel import MeshShape, ParallelConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError
from tencentpretrain.runtime.hardware import Hardware
from tencentpretrain.runtime.memory import machine_memory
from tencentpretrain.runtime.place import launcher_place

_BYTES_PER_ACTIVATION = 100  # For each token, layer and unit of width, with room to spare.
_BYTES_PER_WEIGHT = 20  # With its gradient, the optimizer's state and Muon's copies.
_MEMORY_SHARE = 0.4  # For each of the two.
_MOST_CPU_ACTIVATION_BYTES = 2**31  # Larger batches are no faster there.


class Devices(NamedTuple):
    """The processes of a run, which all have the same kind of device."""

    hardware: Hardware
    shape: MeshShape
    flags: Flags

    @property
    def ranks(self) -> int:
        """How many processes there are."""
        return self.shape.ranks

    @property
    def speed_up(self) -> int:
        """Processes on a CPU share its cores."""
        return self.ranks if self.hardware.device.type == "cuda" else 1

    @property
    def most_weights(self) -> float:
        """The size of the largest model that they can train."""
        return self.most_weights_on_one * self.ranks / self.shape.replicate

    @property
    def most_weights_on_one(self) -> float:
        """The same for one of them alone."""
        return _MEMORY_SHARE * self._memory / _BYTES_PER_WEIGHT

    @property
    def _memory(self) -> float:
        if self.hardware.device.type == "cuda":
            return torch.cuda.get_device_properties(self.hardware.device).total_memory
        return machine_memory() / self.ranks

    def batch_flags(self, rows: float, row_length: int, layers: int, width: int) -> Flags:
        """Cut an update of about `rows` into batches that fit a device."""
        room = _MEMORY_SHARE * self._memory
        if self.hardware.device.type == "cpu":
            room = min(room, _MOST_CPU_ACTIVATION_BYTES)
        fitting = max(1, room // (_BYTES_PER_ACTIVATION * row_length * layers * width))
        steps = math.ceil(rows / self.shape.data / fitting / self.shape.pipeline) * self.shape.pipeline
        return {"batch_size": max(1, round(rows / self.shape.data / steps)), "accumulation_steps": steps}


def find_devices(settings: Settings) -> Devices:
    """Take every GPU of this machine, unless flags say which."""
    config, gpus = settings.build(ParallelConfig), torch.cuda.device_count()
    if launcher_place() or len(config.local_ranks()) < config.world_size:
        raise InputError(
            "train starts its own processes, on one machine; for a launcher or several machines, "
            "run the three commands that its --dry_run prints"
        )
    if not gpus:
        return Devices(Hardware(torch.device("cpu"), settings["precision"]), config.mesh_shape(config.world_size), {})
    is_chosen = settings.is_given("world_size") or settings.is_given("gpu_ranks")
    ranks = config.world_size if is_chosen else gpus
    numbers = config.gpu_ranks or tuple(range(ranks))
    hardware = Hardware(torch.device("cuda", min(numbers[0], gpus - 1)), settings["precision"])
    return Devices(hardware, config.mesh_shape(ranks), {"world_size": ranks, "gpu_ranks": numbers})
