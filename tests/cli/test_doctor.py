import json
import logging

import pytest
import torch

from longreach.ops import backend
from longreach.ops.conv import cpu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_operation_passes_its_check(cli, device):
    result = cli("doctor", "--device", device, "--json")
    report = json.loads(result.out)
    assert [row for row in report["operations"] if not row["passed"]] == []
    assert result.code == 0
    backends = {row["operation"]: row["backend"] for row in report["operations"]}
    assert backends["selective scan"] == {"cpu": "numba", "cuda": "Triton"}[device]


def test_wrong_numbers_are_reported(cli, monkeypatch):
    right = cpu.cpu_conv
    monkeypatch.setattr(cpu, "cpu_conv", lambda *arguments: 1.01 * right(*arguments))
    result = cli("doctor", "--device", "cpu")
    assert result.code == 1
    assert [line.split()[0] for line in result.out.splitlines() if "FAILED" in line] == [
        "convolution"
    ]


@pytest.mark.parametrize(
    ("module", "name", "broken", "remedy"),
    [
        (torch.version, "hip", "7.0", "need an NVIDIA GPU"),
        (backend, "find_spec", lambda name: None, "pip install triton"),
        (backend.shutil, "which", lambda name: None, "install gcc"),
        (backend.sysconfig, "get_paths", lambda: {"include": "/absent"}, "install python3-dev"),
    ],
)
def test_a_gpu_without_tritons_needs_falls_back_and_names_the_remedy(
    module, name, broken, remedy, monkeypatch, caplog
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(backend, "triton_obstacle", backend.triton_obstacle.__wrapped__)
    monkeypatch.setattr(backend, "find_spec", lambda name: object())
    monkeypatch.setattr(backend.shutil, "which", lambda name: name)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(module, name, broken)
    on_gpu = type("OnGpu", (), {"is_cuda": True, "dtype": torch.bfloat16})
    with caplog.at_level(logging.WARNING, "longreach"):
        assert [backend.pick(on_gpu), backend.pick(on_gpu)] == ["portable", "portable"]
    assert [remedy in record.message for record in caplog.records] == [True]
