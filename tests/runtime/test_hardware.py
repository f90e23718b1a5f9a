"""The precision that `auto` comes to, and how a CPU shares batches out."""

import os
import signal
import time

import pytest
import torch

from tencentpretrain.runtime import hardware


@pytest.mark.parametrize(
    ("vendor", "has_bf16", "has_amx", "expected"),
    [
        ("AuthenticAMD", False, False, "fp32"),
        ("AuthenticAMD", True, False, "bf16"),
        ("GenuineIntel", True, False, "fp32"),
        ("GenuineIntel", True, True, "bf16"),
    ],
)
def test_a_cpu_trains_in_bf16_only_where_that_is_faster(tmp_path, monkeypatch, vendor, has_bf16, has_amx, expected):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(hardware, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(hardware, "_cpu_is_faster_in_bf16", hardware._cpu_is_faster_in_bf16.__wrapped__)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    assert hardware.Hardware(torch.device("cpu")).precision_name == expected


@pytest.mark.parametrize(("count", "threads"), [(7, 2), (8, 1)])
def test_many_batches_get_a_thread_each_and_keep_their_order_and_precision(two_threads, count, threads):
    layer = torch.nn.Linear(1, 1)

    def predict(number):
        output = layer(torch.ones(1))
        return number, torch.get_num_threads(), output.dtype, output.requires_grad

    results = hardware.Hardware(torch.device("cpu"), "bf16").predict_all(predict, range(count))
    assert results == [(number, threads, torch.bfloat16, False) for number in range(count)]
    assert torch.get_num_threads() == 2


def test_a_batch_that_fails_stops_the_others_and_gives_the_threads_back(two_threads):
    started = []

    def predict(number):
        started.append(number)
        time.sleep(0.01)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        hardware.Hardware(torch.device("cpu")).predict_all(predict, range(1000))
    assert len(started) < 1000
    assert torch.get_num_threads() == 2


def test_no_number_of_interrupts_leaves_a_thread_running(two_threads):
    finished = []

    def predict(number):
        for _ in range(3):
            time.sleep(0.1)
            if number == 0:
                os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        finished.append(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hardware.Hardware(torch.device("cpu")).predict_all(predict, range(100))
    finally:
        signal.signal(signal.SIGINT, before)
    assert 0 in finished
    assert len(finished) < 100
