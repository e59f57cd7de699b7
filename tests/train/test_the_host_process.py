"""`train` leaves its caller's process as it was, and asks of a card only what it has."""

import os
import signal
import warnings
from contextlib import suppress

import pytest
import torch

from longreach.ops.compiled import memory
from longreach.train import Observer, train
from longreach.train.world import has_bf16
from tests.train.children import StopAt
from tests.train.runs import micro_config


@pytest.fixture
def allocator_changes(monkeypatch):
    """Whatever changes the allocator first asks which one it is."""
    asked = []
    monkeypatch.setattr(memory.platform, "libc_ver", lambda: asked.append(True) or ("", ""))
    return asked


def settings():
    return {
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "warnings": list(warnings.filters),
        "random": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only warning": torch.is_deterministic_algorithms_warn_only_enabled(),
        "products": torch.get_float32_matmul_precision(),
    }


@pytest.mark.parametrize("stop", [None, 1])
def test_a_run_leaves_the_process_as_it_was(text, tmp_path, allocator_changes, stop):
    config = micro_config(text, steps=2, system__deterministic=True)
    train(micro_config(text, steps=1), tmp_path / "first")  # Imports have effects of their own.
    torch.use_deterministic_algorithms(False, warn_only=True)
    try:
        before = settings()
        with suppress(SystemExit):
            train(config, tmp_path / "run", observer=StopAt(stop))
        assert settings() == before and not allocator_changes
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_command_keeps_freed_memory(cli, allocator_changes, tmp_path):
    cli("train", "--device", "cpu", "--data", tmp_path / "absent", "--out", tmp_path / "run")
    assert allocator_changes


def test_a_signal_during_the_last_save_reaches_the_caller(text, tmp_path, monkeypatch):
    def export(*arguments):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("longreach.train.checkpoints.export", export)
    with pytest.raises(KeyboardInterrupt):
        train(micro_config(text, steps=1), tmp_path)
    assert (tmp_path / "result.json").exists()


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_only_a_card_from_ampere_on_trains_in_bf16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert has_bf16(torch.device("cuda", 0)) == expected
    assert not has_bf16(torch.device("cpu"))


@pytest.mark.gpu
def test_an_older_card_resumes_a_bf16_run_in_fp32(text, tmp_path, monkeypatch):
    config, precisions, observer = micro_config(text, system__device="cuda"), [], Observer()
    observer.started = lambda config, step: precisions.append(config.system.precision)
    train(config, tmp_path, observer=observer)
    monkeypatch.setattr("longreach.train.trainer.has_bf16", lambda device: False)
    train(config.overridden({"steps": 7}), tmp_path, resume=True, observer=observer)
    assert precisions == ["bf16", "fp32"]
