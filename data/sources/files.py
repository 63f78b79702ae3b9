"""A source file is read in ranges of bytes, wherever it is."""

import io
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from fsspec import AbstractFileSystem

from ..network import retry

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


def split_name(name: str) -> tuple[str, str, str | None]:
    """Return a file name's stem, its format's suffix in lower case, and its compression."""
    path = PurePosixPath(name)
    if compression := _COMPRESSIONS.get(path.suffix.lower()):
        path = path.with_suffix("")
    return str(path).removesuffix(path.suffix), path.suffix.lower(), compression


@dataclass(frozen=True)
class SourceFile:
    fs: AbstractFileSystem
    path: str
    name: str  # within the source
    size: int
    stamp: str  # changes whenever the file may have, and is free to get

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
                return file.read(length)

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
