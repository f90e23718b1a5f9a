"""The precision that `auto` comes to."""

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
