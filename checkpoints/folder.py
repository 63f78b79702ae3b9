"""In a `Folder`, on a disk or at any fsspec URL, a file appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.implementations.local import LocalFileSystem

from .errors import CheckpointError
from .uploads import DRAFT_SUFFIX, abort_uploads, upload


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class Folder:
    def __init__(
        self, url: str, check: Callable[[], None] | None = None, own_connections: bool = False
    ) -> None:
        """Open a folder. `check` is called before each change in or below it, and may raise.

        With `own_connections`, its requests do not queue behind the process's uploads.
        """
        self.url, self._check = url.rstrip("/") or url, check
        try:
            fs, self._path = fsspec.url_to_fs(url)
            self._object_store = None
            if fs.async_impl:  # other processes write here too, so a kept listing would mislead
                options = {"use_listings_cache": False, "skip_instance_cache": own_connections}
                self._object_store = fsspec.url_to_fs(url, **options)[0]
        except (ValueError, ImportError) as error:
            raise CheckpointError(f"cannot open {url}: {error}") from error
        self.local = Path(self._path) if isinstance(fs, LocalFileSystem) else None

    @property
    def _fs(self) -> Any:
        # Threads cannot share an SSH connection, so fsspec keeps one for each.
        return self._object_store or fsspec.url_to_fs(self.url)[0]

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}", self._check)

    def check(self) -> None:
        """Raise if this folder may not be changed."""
        if self._check:
            self._check()

    def names(self) -> list[str]:
        try:
            self._fs.invalidate_cache(self._path)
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
                path = f"{self._path}/{name}"
                upload(self._fs, str(Path(scratch, name)), path, uploaded, self._check)
            return
        self.check()
        self.local.mkdir(parents=True, exist_ok=True)
        draft = self.local / (name + DRAFT_SUFFIX)
        try:
            yield draft
            _sync(draft)
            self.check()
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
        self.check()
        with suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._path}/{name}")

    def remove_if_empty(self) -> None:
        if not self._object_store:
            with suppress(OSError):
                self._fs.rmdir(self._path)

    def abort_uploads(self) -> None:
        self.check()
        abort_uploads(self._fs, self._path)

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
