"""Run work as one rank of a group, or spawn this machine's ranks and watch them."""

import functools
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
from tencentpretrain.errors import InputError, Interrupted, RankLost, as_failure
from tencentpretrain.runtime.group import joined
from tencentpretrain.runtime.hardware import requested_device
from tencentpretrain.runtime.logs import logging_to
from tencentpretrain.runtime.place import Place, exit_with_parent
from tencentpretrain.runtime.plugins import import_plugins
from tencentpretrain.runtime.signals import StopRequest

Work = Callable[[torch.device], None]

_GRACE_SECONDS = 5  # For the other ranks to say why they stop, once one has.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def run_rank(work: Work, place: Place, backend: str) -> None:
    """Join the group at `place`, and run `work` on this rank's device."""
    device = requested_device(place.local_rank) if torch.cuda.is_available() else torch.device("cpu")
    with joined(place, "cpu:gloo,cuda:nccl" if device.type == "cuda" and backend == "nccl" else "gloo"):
        work(device)


def spawn_ranks(work: Work, config: ParallelConfig, process: ProcessConfig, names_master: bool) -> None:
    """Run `work` in a new process for each of this machine's ranks. `names_master` says that --master_ip was given."""
    ranks = config.local_ranks()
    with tempfile.TemporaryDirectory() as folder:
        # Ranks on one machine meet in a file, so that two runs there do not compete for a port.
        is_local = len(ranks) == config.world_size and (len(ranks) == 1 or not names_master)
        address = f"file://{Path(folder, 'store')}" if is_local else _checked_address(config.master_ip)
        devices = config.gpu_ranks if config.world_size == 1 and config.gpu_ranks else range(len(ranks))
        places = [Place(*pair, config.world_size, address) for pair in zip(ranks, devices, strict=True)]
        # The default address says localhost even where other machines will come to it.
        stays_here = urlsplit(address).hostname in _LOOPBACK if names_master else urlsplit(address).hostname is None
        threads = None if "OMP_NUM_THREADS" in os.environ else max(1, torch.get_num_threads() // len(places))
        _supervise(functools.partial(_spawned, work, config.backend, process, threads, stays_here), places)


def _checked_address(master_ip: str) -> str:
    address = master_ip if "://" in master_ip else f"tcp://{master_ip}"
    try:
        parts = urlsplit(address)
        if parts.scheme == "file" or (parts.scheme == "tcp" and parts.hostname and parts.port):
            return address
    except ValueError:
        pass
    raise InputError(f"--master_ip {master_ip}: expected tcp://HOST:PORT")


def _supervise(target: Callable[[Place, Connection], None], places: list[Place]) -> None:
    """Pass signals on, end all ranks when one ends badly, and raise the cause once."""
    context = multiprocessing.get_context("spawn")
    reports, reporter = context.Pipe(duplex=False)
    processes = {place.rank: context.Process(target=target, args=(place, reporter)) for place in places}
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
                if failures or any(process.exitcode for process in processes.values()):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            codes = {rank: process.exitcode for rank, process in processes.items()}
        finally:
            for process in processes.values():
                if process.is_alive():
                    process.kill()
                    process.join()
    if failures or any(codes.values()):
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


def _spawned(
    work: Work,
    backend: str,
    process: ProcessConfig,
    threads: int | None,
    stays_here: bool,
    place: Place,
    reporter: Connection,
) -> None:
    exit_with_parent()
    os.setpgid(0, 0)  # Ctrl-C goes to the parent alone, which passes it on once.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # The rank may still write to the terminal.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a killed rank would leak with a warning.
    if threads:
        torch.set_num_threads(threads)
    os.environ.update(RANK=str(place.rank), LOCAL_RANK=str(place.local_rank), WORLD_SIZE=str(place.size))
    if stays_here:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        with logging_to(process, place.rank):
            import_plugins(process.plugins)
            run_rank(work, place, backend)
    except Exception as error:
        if (failure := as_failure(error)) is None:
            raise
        if process.debug:
            traceback.print_exc()
        reporter.send(failure)
        sys.exit(1)
