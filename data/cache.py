"""The cache keeps files that can be made again on this machine, within a fixed size."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

LIMIT_BYTES = 50 * 2**30


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("SLOTSTACK_CACHE") or platformdirs.user_cache_dir("slotstack"))
    (folder / name).mkdir(parents=True, exist_ok=True)
    return folder / name


def cached(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """Return the file that `make` writes for this key. Open it at once: it may be evicted later."""
    path = cache_folder(kind) / xxhash.xxh3_128_hexdigest(key.encode())
    with FileLock(cache_folder("locks") / path.name):
        if not path.exists():
            _evict(path.parent)
            handle, draft = tempfile.mkstemp(dir=path.parent)
            try:
                make(Path(draft))
                os.fsync(handle)
                os.replace(draft, path)
            finally:
                os.close(handle)
                Path(draft).unlink(missing_ok=True)
        path.touch()
    return path


def _evict(folder: Path) -> None:
    """Drop the least recently opened files. A reader that has one open keeps reading it."""
    with suppress(FileNotFoundError):  # another process is at the same work
        total = 0
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > LIMIT_BYTES:
                path.unlink()
