"""These locks are the system's own, so they die with the process that holds them.

Some shared disks have none, and nothing here falls back on a marker file, which would outlive a
killed process and block every other host.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock, and yield whether the disk has locks. Not waiting raises `BlockingIOError`."""
    with path.open("ab") as file:
        yield _flock(file.fileno(), fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def is_locked(path: Path) -> bool | None:
    """Say whether a process holds the lock, or return None if the disk cannot tell."""
    try:
        with path.open("rb") as file:
            return False if _flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB) else None
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return None


def _flock(handle: int, operation: int) -> bool:
    try:
        fcntl.flock(handle, operation)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
