"""One writing process for a folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from longreach.errors import LongreachError


@contextmanager
def locked(lock_file: Path, doing: str) -> Iterator[None]:
    """Hold the folder of `lock_file`, making it if need be, and removing it again if it is unused.

    The lock file outlasts only a process that was killed.
    """
    folder = lock_file.parent
    is_new = not folder.exists()
    if not (is_new or folder.is_dir()):
        raise LongreachError(f"{folder} is a file, where a folder is needed")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise LongreachError(f"another process is {doing} in {folder}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes the file on release, and not before.
            lock_file.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):
                folder.rmdir()
