"""Processes that take jobs one after another, and never outlive their parent.

The standard pools either hang when a worker is killed, or go on to the next job after a signal.
Here a signal ends a worker once its run has saved a checkpoint.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar, cast

import torch

from longreach.errors import LongreachError

Work = TypeVar("Work", bound=Callable[[], None])


class Workers:
    """Up to `count` processes that share this one's cores. Each calls `prepare` first.

    With a count of one, jobs run in this process.
    """

    def __init__(self, count: int, prepare: Callable[[], None] | None = None) -> None:
        self._count, self._prepare = count, prepare
        self._processes: dict[Any, BaseProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join()

    def run(self, jobs: Iterable[Work]) -> Iterator[Work]:
        """Yield each job when it has run. The first failure is raised."""
        waiting = list(jobs)
        if self._count == 1:
            for job in waiting:
                job()
                yield job
            return
        while len(self._processes) < min(self._count, len(waiting)):
            self._start()
        busy: dict[Any, Work] = {}
        while waiting or busy:
            for pipe in self._processes.keys() - busy.keys():
                if waiting:
                    busy[pipe] = waiting.pop(0)
                    with suppress(ConnectionError):  # Reading its reply says what happened.
                        pipe.send(busy[pipe])
            for pipe in wait(list(busy)):
                self._check_reply(pipe)
                yield busy.pop(pipe)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        threads = max(1, torch.get_num_threads() // self._count)
        process = context.Process(target=_serve, args=(theirs, threads, self._prepare))
        with _ignoring_ctrl_c():
            process.start()
        theirs.close()
        self._processes[ours] = process

    def _check_reply(self, pipe: Any) -> None:
        try:
            failure = pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes[pipe]
            process.join()
            raise LongreachError(
                f"a worker ended with status {process.exitcode}; finished runs are kept, so "
                "resume the comparison, with fewer --jobs if memory ran out"
            ) from None
        if failure is not None:
            raise LongreachError(failure)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """A new worker inherits this, so Ctrl-C cannot end its imports with a traceback."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _serve(pipe: Connection, threads: int, prepare: Callable[[], None] | None) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if prepare is not None:
        prepare()
    gc.freeze()  # Each capture of a CUDA graph collects garbage, and would walk all of torch.
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        while job := pipe.recv():
            try:
                job()
            except (LongreachError, OSError) as error:
                pipe.send(str(error))
            else:
                pipe.send(None)


def _follow_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os.kill(os.getpid(), signal.SIGTERM)
