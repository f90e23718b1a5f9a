"""Start the processes of a run: join those that torchrun or deepspeed started, spawn our own, or be the only one."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from urllib.parse import urlsplit

import torch
from tqdm import tqdm

from tencentpretrain.config.parallel import ParallelConfig
from tencentpretrain.config.run import ProcessConfig
from tencentpretrain.config.settings import Settings
from tencentpretrain.errors import InputError, Interrupted, RankLost, as_failure
from tencentpretrain.runtime.group import joined
from tencentpretrain.runtime.hardware import default_device, requested_device
from tencentpretrain.runtime.logs import logging_to
from tencentpretrain.runtime.place import Place, exit_with_parent, launcher_place
from tencentpretrain.runtime.plugins import import_plugins
from tencentpretrain.runtime.signals import StopRequest

Work = Callable[[torch.device, Settings], None]

_GRACE_SECONDS = 5  # For the other ranks to say why they stop, once one has.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def launch(work: Work, settings: Settings, prefers_gpu: bool = False, only_checks: bool = False) -> None:
    """Run `work` on every rank of this machine. With `only_checks`, no process is spawned."""
    config = settings.build(ParallelConfig)
    if place := launcher_place():
        if settings.is_given("world_size") and config.world_size != place.size:
            raise InputError(f"the launcher started {place.size} processes, not {settings.describe('world_size')}")
        settings.mark_needless(["gpu_ranks", "master_ip"], "the launcher decides that")
        _run_rank(work, settings, place)
        return
    ranks = config.local_ranks()
    if config.world_size == 1:
        settings.mark_needless(["master_ip", "backend"], "there is one process")
    if (config.world_size > 1 or config.uses_deepspeed) and not only_checks:
        with tempfile.TemporaryDirectory() as folder:
            # Ranks on one machine meet in a file, so that two runs there do not compete for a port.
            is_local = len(ranks) == config.world_size and (len(ranks) == 1 or not settings.is_given("master_ip"))
            address = f"file://{Path(folder, 'store')}" if is_local else _checked_address(config.master_ip)
            devices = config.gpu_ranks if config.world_size == 1 and config.gpu_ranks else range(len(ranks))
            places = [Place(*pair, config.world_size, address) for pair in zip(ranks, devices, strict=True)]
            _spawn(work, settings, places)
    elif config.gpu_ranks and config.world_size == 1:
        work(requested_device(config.gpu_ranks[0]), settings)
    else:
        is_parallel = config.world_size > 1 or config.uses_deepspeed
        work(default_device() if prefers_gpu or is_parallel else requested_device(None), settings)


def _run_rank(work: Work, settings: Settings, place: Place) -> None:
    device = requested_device(place.local_rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu" and settings["backend"] != "gloo":
        settings.mark_needless(["backend"], "torch sees no GPU, and CPUs use gloo")
    with joined(place, "cpu:gloo,cuda:nccl" if device.type == "cuda" and settings["backend"] == "nccl" else "gloo"):
        work(device, settings)


def _checked_address(master_ip: str) -> str:
    address = master_ip if "://" in master_ip else f"tcp://{master_ip}"
    try:
        parts = urlsplit(address)
        if parts.scheme == "file" or (parts.scheme == "tcp" and parts.hostname and parts.port):
            return address
    except ValueError:
        pass
    raise InputError(f"--master_ip {master_ip}: expected tcp://HOST:PORT")


def _spawn(work: Work, settings: Settings, places: list[Place]) -> None:
    """Pass signals on, end all ranks when one ends badly, and raise the cause once."""
    context = multiprocessing.get_context("spawn")
    threads = None if "OMP_NUM_THREADS" in os.environ else max(1, torch.get_num_threads() // len(places))
    reports, reporter = context.Pipe(duplex=False)
    processes = {
        one.rank: context.Process(target=_spawned, args=(work, settings, one, threads, reporter)) for one in places
    }
    failures, deadline, has_passed_on = [], float("inf"), False
    with StopRequest() as stop:
        try:
            for process in processes.values():
                process.start()
            while (running := [one for one in processes.values() if one.is_alive()]) or reports.poll():
                if time.monotonic() > deadline:
                    break
                wait([reports, *(process.sentinel for process in running)], timeout=0.2)
                if reports.poll():
                    failures.append(reports.recv())
                if stop.signal_number and not has_passed_on:
                    has_passed_on = True
                    for process in running:
                        process.terminate()
                if any(process.exitcode for process in processes.values()):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            codes = {rank: process.exitcode for rank, process in processes.items()}
        finally:
            for process in processes.values():
                if process.is_alive():
                    process.kill()
                    process.join()
    if any(codes.values()):
        raise _cause(failures, codes, stop.signal_number)


def _cause(failures: list[Exception], codes: Mapping[int, int | None], signal_number: int) -> Exception:
    """That a rank was lost is only an echo of why."""
    cause = next((failure for failure in failures if not isinstance(failure, RankLost)), None)
    if signal_number and (cause is None or isinstance(cause, Interrupted)):
        # The ranks got SIGTERM, whichever signal the user sent.
        message = str(cause or "stopped by SIGTERM").replace("SIGTERM", signal.Signals(signal_number).name)
        return Interrupted(message, signal_number)
    if cause:
        return cause
    for rank, code in codes.items():
        if code and code < 0:
            return RankLost(f"rank {rank} was killed by {signal.Signals(-code).name}")
    return failures[0] if failures else RankLost("a rank ended with an error, as it says above")


def _spawned(work: Work, settings: Settings, place: Place, threads: int | None, reporter: Connection) -> None:
    exit_with_parent()
    os.setpgid(0, 0)  # Ctrl-C goes to the parent alone, which passes it on once.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # The rank may still write to the terminal.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a killed rank would leak with a warning.
    if threads:
        torch.set_num_threads(threads)
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(place.local_rank), WORLD_SIZE=str(place.size))
    # The default address says localhost even where other machines will come to it.
    host, is_named = urlsplit(place.address).hostname, settings.is_given("master_ip")
    if (is_named and host in _LOOPBACK) or (not is_named and host is None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    process = settings.build(ProcessConfig)
    try:
        with logging_to(process, place.rank):
            import_plugins(process.plugins)
            _run_rank(work, settings, place)
    except Exception as error:
        if (failure := as_failure(error)) is None:
            raise
        if process.debug:
            traceback.print_exc()
        reporter.send(failure)
        sys.exit(1)
