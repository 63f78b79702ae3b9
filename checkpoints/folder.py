"""In a `Folder`, on a disk or at any fsspec URL, a file appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.implementations.local import LocalFileSystem

from .errors import CheckpointError

DRAFT_SUFFIX = ".partial"


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or url
        try:
            # Other processes write here too, so a remembered listing would mislead.
            self._fs, self._path = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise CheckpointError(f"cannot open {url}: {error}") from error
        self.local = Path(self._path) if isinstance(self._fs, LocalFileSystem) else None

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    def names(self) -> list[str]:
        try:
            paths = self._fs.ls(self._path, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str) -> bytes | None:
        try:
            return self._fs.cat_file(f"{self._path}/{name}")
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with self.creating(name) as path:
            path.write_bytes(content)

    @contextmanager
    def creating(self, name: str, uploaded: Callback = DEFAULT_CALLBACK) -> Iterator[Path]:
        """Yield a local path to write to. If the block ends well, it durably becomes this file."""
        if self.local is None:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch, name)
                if not self._fs.async_impl:  # object stores have no folders; SFTP and the like do
                    self._fs.makedirs(self._path, exist_ok=True)
                self._fs.put_file(
                    str(Path(scratch, name)), f"{self._path}/{name}", callback=uploaded
                )
            return
        self.local.mkdir(parents=True, exist_ok=True)
        draft = self.local / (name + DRAFT_SUFFIX)
        try:
            yield draft
            _sync(draft)
            draft.replace(self.local / name)
            _sync(self.local)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def fetched(self, name: str) -> Iterator[Path]:
        """Yield a local path with this file's content."""
        if self.local is not None:
            yield self.local / name
            return
        with tempfile.TemporaryDirectory() as scratch:
            self._fs.get_file(f"{self._path}/{name}", str(Path(scratch, name)))
            yield Path(scratch, name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._path}/{name}")

    def remove_if_empty(self) -> None:
        if self.local is not None:
            with suppress(OSError):
                self.local.rmdir()

    def try_writing(self, name: str) -> None:
        """Raise if a file cannot be written here. Nothing is left behind, not even the folder."""
        folder = Folder(str(self.nearest_on_disk())) if self.local else self
        folder.write(name, b"")
        folder.remove(name)

    def nearest_on_disk(self) -> Path:
        """Return the nearest folder that exists, or the temporary one for a remote folder."""
        path = self.local or Path(tempfile.gettempdir())
        return next(each for each in (path, *path.parents) if each.exists())

    def free_bytes(self) -> int:
        """Return the room on the disk that files are written to, or that they pass through."""
        return shutil.disk_usage(self.nearest_on_disk()).free
