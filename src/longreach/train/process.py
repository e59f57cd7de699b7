"""What a run changes about its process, and puts back: signal handlers and torch's settings."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch


@dataclass
class StopRequest:
    """The signal that asked the run to stop, or zero."""

    number: int = 0


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Hold SIGTERM and Ctrl-C until the run can save. A second Ctrl-C is not held."""
    request = StopRequest()

    def hold(number: int, frame: object) -> None:
        if number == request.number == signal.SIGINT:
            raise KeyboardInterrupt
        request.number = number

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    previous = {number: signal.signal(number, hold) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_on(number: int) -> NoReturn:
    """End as Python would have, had the signal not been held."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def own_randomness(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Leave the caller's random state alone, and if asked use only reproducible algorithms."""
    previous = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(previous)


def reseed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
