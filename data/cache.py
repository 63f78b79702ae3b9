"""The cache keeps files that can be made again on this machine, within a fixed size."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import platformdirs
import xxhash

from .errors import CacheError
from .locks import locked

LIMIT_BYTES = 50 * 2**30


def cache_path(name: str) -> Path:
    return Path(os.environ.get("SLOTSTACK_CACHE") or platformdirs.user_cache_dir("slotstack"), name)


def cache_folder(name: str) -> Path:
    try:
        cache_path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(error) from error
    return cache_path(name)


def _unusable(error: OSError) -> CacheError:
    return CacheError(
        f"cannot write to the cache, {cache_path('')}: {error.strerror}. "
        "Set SLOTSTACK_CACHE to a folder with room"
    )


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def _entry(kind: str, key: str) -> Path:
    return cache_path(kind) / xxhash.xxh3_128_hexdigest(key.encode())


def is_cached(kind: str, key: str) -> bool:
    return _entry(kind, key).exists()


def cached(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """Return the file that `make` writes for this key. Open it at once: it may be evicted later.

    A file that does not match its checksum is made again.
    """
    path = cache_folder(kind) / _entry(kind, key).name
    checksum = cache_folder("locks") / path.name  # it is also the file's lock
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(checksum))
        except OSError as error:
            raise _unusable(error) from error
        if path.exists() and checksum.read_bytes() == file_digest(path).encode():
            path.touch()
            return path
        for limit in (LIMIT_BYTES, 0):  # on a full disk, everything else makes way
            _evict(path.parent, limit)
            try:
                _write(path, make)
                checksum.write_text(file_digest(path))
                break
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if not limit:
                    raise _unusable(error) from error
    return path


def _write(path: Path, make: Callable[[Path], object]) -> None:
    handle, draft = tempfile.mkstemp(dir=path.parent)
    try:
        make(Path(draft))
        os.fsync(handle)
        os.replace(draft, path)
    finally:
        os.close(handle)
        Path(draft).unlink(missing_ok=True)


def _evict(folder: Path, limit: int) -> None:
    """Drop the least recently opened files. A reader that has one open keeps reading it."""
    with suppress(FileNotFoundError):  # another process is at the same work
        total = 0
        for path in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > limit:
                path.unlink()
