"""What the tests' child processes do."""

import os
import resource
import signal
import sys
import time

import torch
from torch import distributed as dist

from longreach import LongreachError
from longreach.cli import main
from longreach.train import Observer, train


class StopAt(Observer):
    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def stepped(self, metrics):
        if metrics["step"] == self.step:
            signal.raise_signal(self.number)


class Reporter(Observer):
    """Sends each step's number, and after `most` steps waits to be killed."""

    def __init__(self, pipe, most):
        self.pipe, self.left = pipe, most

    def stepped(self, metrics):
        self.pipe.send(metrics["step"])
        self.left -= 1
        if self.left == 0:
            time.sleep(600)


def reporting(config, out, pipe, most):
    torch.set_num_threads(1)
    train(config, out, resume=True, observer=Reporter(pipe, most))


class DiskFiller(Observer):
    """After `step`, no file can grow past `most_bytes`: writes fail part-way, as on a full disk."""

    def __init__(self, step, most_bytes):
        self.step, self.most_bytes = step, most_bytes

    def started(self, config, step):
        self.stepped({"step": step})

    def stepped(self, metrics):
        if metrics["step"] == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.most_bytes, self.most_bytes))


def filling_the_disk(config, out, pipe, step, most_bytes):
    torch.set_num_threads(1)
    try:
        train(config, out, resume=True, observer=DiskFiller(step, most_bytes))
    except LongreachError as error:
        pipe.send(str(error))


def as_rank(rank, size, store, jobs):
    """Run jobs of (config, folder, step to stop at); a run's error goes beside its folder."""
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # Fills new storage with NaN.
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for config, out, stop in jobs:
        try:
            train(config, out, resume=True, observer=StopAt(stop))
        except SystemExit as exit_request:
            assert exit_request.code == 143
        except LongreachError as error:
            out.with_suffix(f".error{rank}").write_text(str(error))
    dist.destroy_process_group()


def hanging(rank, size, store, config, out):
    """The first rank stops for good after a step."""
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    train(config.replace(steps=1), out)  # So that the limit need not allow for imports.
    observer = Observer()
    observer.stepped = lambda metrics: time.sleep(600)
    with out.with_suffix(f".error{rank}").open("w") as sys.stderr:
        limited = config.overridden({"system.timeout_minutes": 0.05})
        train(limited, out, resume=True, observer=observer)


def as_launched(rank, size, port, arguments, log):
    """The command line, in the environment that torchrun gives a rank."""
    torch.set_num_threads(1)
    place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    with open(f"{log}{rank}", "w") as sys.stdout:
        main([str(argument) for argument in arguments])
