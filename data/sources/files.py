"""A source file is read in ranges of bytes, wherever it is."""

import io
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Self

import fsspec
from fsspec import AbstractFileSystem

from ..errors import DataError
from ..network import retry

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_COMPRESSIONS |= {".xz": "xz", ".lzma": "xz", ".lz4": "lz4"}
# By protocol, the field of `info` that changes whenever a file is written.
_VERSIONS = {"file": "mtime", "s3": "ETag", "gs": "generation"}


def _version(fs: AbstractFileSystem, info: dict[str, Any]) -> str | None:
    fields = (field for protocol, field in _VERSIONS.items() if protocol in fs.protocol)
    return next((str(info[field]) for field in fields if field in info), None)


def split_name(name: str) -> tuple[str, str, str | None]:
    """Return a file name's stem, its format's suffix in lower case, and its compression."""
    path = PurePosixPath(name)
    if compression := _COMPRESSIONS.get(path.suffix.lower()):
        path = path.with_suffix("")
    is_text = path.suffix == ".tokens" and not path.stem.isdecimal()  # WikiText's, and no shard
    return (
        str(path).removesuffix(path.suffix),
        ".txt" if is_text else path.suffix.lower(),
        compression,
    )


@dataclass(frozen=True)
class SourceFile:
    fs: AbstractFileSystem
    path: str
    name: str  # within the source
    size: int
    stamp: str  # changes whenever the file may have, and is free to get
    version: str | None = None  # where the storage has one, which each read then checks

    @classmethod
    def of(cls, fs: AbstractFileSystem, info: dict[str, Any], name: str) -> Self:
        stamp = fsspec.utils.tokenize(info)
        return cls(fs, info["name"], name, info["size"], stamp, _version(fs, info))

    def beside(self, suffix: str, outage_minutes: float) -> Self | None:
        """Return the file that has this one's stem and another suffix, if there is one."""
        path = self.path.rpartition(".")[0] + suffix
        try:
            return self.of(self.fs, retry(lambda: self.fs.info(path), path, outage_minutes), path)
        except FileNotFoundError:
            return None

    @property
    def suffix(self) -> str:
        return split_name(self.name)[1]

    @property
    def compression(self) -> str | None:
        return split_name(self.name)[2]

    def read(self, start: int, end: int, outage_minutes: float) -> bytes:
        """Fetch exactly these bytes, in one request."""
        length = min(end, self.size) - start

        def fetch() -> bytes:
            with self.fs.open(self.path, "rb", cache_type="none", size=self.size) as file:
                file.seek(start)
                content = file.read(length)
            if self.version:
                self.fs.invalidate_cache(self.path)
                if _version(self.fs, self.fs.info(self.path)) != self.version:
                    raise DataError("it has changed since this launch began; launch it again")
            return content

        content = retry(fetch, self.name, outage_minutes) if length > 0 else b""
        if len(content) < length:
            raise OSError("it is shorter than when the source was listed")
        return content

    def open(self, outage_minutes: float) -> "_Ranges":
        """Open it unbuffered. A broken connection costs one read, and not all before it."""
        return _Ranges(self, outage_minutes)


class _Ranges(io.RawIOBase):
    def __init__(self, file: SourceFile, outage_minutes: float) -> None:
        self._file, self._outage_minutes, self._position = file, outage_minutes, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._position + len(buffer)
        content = self._file.read(self._position, end, self._outage_minutes)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
