"""Choose the device and the precision."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from tencentpretrain.errors import InputError
from tencentpretrain.runtime.signals import StopRequest

logger = logging.getLogger(__name__)

_PEAK_TFLOPS = {"A100": 312.0, "H[12]00(?!.*(PCIe|NVL))": 989.0}
_CPU_INFO = Path("/proc/cpuinfo")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FEWEST_BATCHES_PER_THREAD = 4  # With fewer, the wait for the last one costs more than is gained.

Given = TypeVar("Given")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Hardware:
    """A device, and the precision that was asked of it."""

    device: torch.device
    precision: str = "auto"

    def set_up(self, keep_freed: bool = True) -> None:
        """Tune the process for this device, before it runs a model."""
        if self.device.type == "cuda":
            # It makes a plan for each new shape, which takes longer than a step. Full rows may ask for it by name.
            torch.backends.cuda.enable_cudnn_sdp(False)
            return
        _tune_allocator(keep_freed)
        # oneDNN and torch each keep 1,024 kernels, one per shape. In 16 bits sizes are rounded, so shapes come back;
        # in fp32 they do not, and the kernels would only fill some 300 MiB. A process gets to choose only once.
        capacity = 16 if self.dtype(training=True) == torch.float32 else 512
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, str(capacity))

    def set_up_for_training(self, deterministic: bool, keep_freed: bool) -> None:
        """As `set_up`. A GPU's backward passes repeat bit for bit only if that is asked for."""
        self.set_up(keep_freed)
        if self.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats only with a fixed workspace.
            torch.use_deterministic_algorithms(deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def dtype(self, training: bool) -> torch.dtype:
        """Return the type of the matrix products."""
        if self.precision != "auto":
            return _DTYPES[self.precision]
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        return torch.bfloat16 if training and _cpu_is_faster_in_bf16() else torch.float32

    def autocast(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        """Run the enclosed products in that type."""
        dtype = self.dtype(training)
        return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(self.device.type, dtype)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Run a model without gradients, in the precision of inference."""
        with torch.no_grad(), self.autocast(training=False):
            yield

    def predict_all(self, predict: Callable[[Given], Made], batches: Sequence[Given]) -> list[Made]:
        """Return the result for each batch. A CPU's threads take a batch each, and so never wait for one another."""

        def run_in_thread(batch: Given) -> Made:
            torch.set_autocast_cache_enabled(False)  # Each thread would hold a copy of the weights.
            with self.predicting():
                return predict(batch)

        threads = torch.get_num_threads()
        if self.device.type != "cpu" or threads == 1 or len(batches) < _FEWEST_BATCHES_PER_THREAD * threads:
            with self.predicting():
                return list(map(predict, batches))
        torch.set_num_threads(1)  # New threads inherit it.
        pool = ThreadPoolExecutor(threads)
        try:
            return list(pool.map(run_in_thread, batches))
        except BaseException:
            with StopRequest(may_be_forced=False):  # A process that exits while a thread is in torch aborts.
                pool.shutdown(cancel_futures=True)
            raise
        finally:
            pool.shutdown()
            torch.set_num_threads(threads)

    @property
    def precision_name(self) -> str:
        """What `auto` comes to in training."""
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype(training=True))

    @property
    def peak_tflops(self) -> float | None:
        """The maker's figure for dense products in 16 bits."""
        if self.device.type != "cuda" or self.precision_name == "fp32":
            return None
        name = torch.cuda.get_device_name(self.device)
        return next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, name)), None)

    def __str__(self) -> str:
        return f"{self.device} in {self.precision_name}"


def default_device() -> torch.device:
    """Return the first GPU, or else the CPU."""
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def inference_hardware(precision: str) -> Hardware:
    """Set up and return the device on which a stored model runs."""
    hardware = Hardware(default_device(), precision)
    hardware.set_up()
    return hardware


def requested_device(gpu: int | None) -> torch.device:
    """Select and return the device of --gpu_ranks."""
    if gpu is None or not torch.cuda.is_available():
        if gpu is not None:
            logger.warning("--gpu_ranks is set, but torch sees no GPU: training on the CPU")
        elif torch.cuda.is_available():
            logger.warning("Training on the CPU although there is a GPU; --gpu_ranks 0 uses it")
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise InputError(f"this run asks for GPU {gpu}, but torch sees only {torch.cuda.device_count()}")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


@functools.cache
def _cpu_is_faster_in_bf16() -> bool:
    """Without avx512_bf16 it is emulated. Intel's version of that is slower than fp32 too; only its AMX gains."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.cpu._is_avx512_bf16_supported():
        return False
    return torch.cpu._is_amx_tile_supported() or "GenuineIntel" not in _CPU_INFO.read_text()


def _tune_allocator(keep_freed: bool) -> None:
    """Whether glibc keeps each step's freed tensors, which is faster, or hands them back to be zeroed again."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(trim_threshold, 2**31 - 1 if keep_freed else 1 << 20)
        libc.mallopt(mmap_threshold, 1 << 26 if keep_freed else 1 << 18)
