"""Ends a rank that has stopped making progress, which would otherwise hold its job for ever.

A collective cannot be interrupted, so a thread reports where the rank is and exits the process.
The ranks that wait for a hung one do the same, also if that one is frozen or gone.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_TICKS = 100
_FRAMES = 8
_GRACE_SECONDS = 1  # For the other ranks to report, before this one's exit breaks their waits.


class Watchdog:
    def __init__(self) -> None:
        self._idle_ticks, self._paused = 0, False

    def feed(self) -> None:
        self._idle_ticks = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._idle_ticks, self._paused = 0, False

    @contextmanager
    def watching(self, minutes: float, rank: int) -> Iterator[None]:
        """Time is counted in ticks, so that a job that is suspended as a whole loses none."""
        over, watched = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not over.wait(60 * minutes / _TICKS):
                self._idle_ticks += not self._paused
                if self._idle_ticks >= _TICKS:
                    stack = traceback.format_stack(sys._current_frames()[watched], _FRAMES)
                    sys.stderr.write(
                        f"{''.join(stack)}error: rank {rank} has hung or waited at the place above "
                        f"for {minutes:g} minutes (system.timeout_minutes), so the job ends; "
                        "--resume continues from the last checkpoint\n"
                    )
                    sys.stderr.flush()
                    time.sleep(_GRACE_SECONDS)
                    os._exit(2)

        thread = threading.Thread(target=watch, name="longreach-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
