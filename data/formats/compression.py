"""These decompressors read every stream of an archive, and raise if one is cut short or damaged.

Python's own `bz2.open` and `lzma.open` would take a damaged later stream for the end of the file.
"""

import gzip
import io
import lzma
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import pyarrow as pa


def _zstd(content: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # By default it refuses the windows of `zstd --long`.
    return zstd.open(content, options={zstd.DecompressionParameter.window_log_max: 31})


class _Xz(io.RawIOBase):
    def __init__(self, content: IO[bytes]) -> None:
        self._content, self._stream = content, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked:
            if self._stream.eof:
                packed = self._stream.unused_data.lstrip(b"\0")  # zeros may pad a stream
                while not packed and (more := self._content.read(2**16)):
                    packed = more.lstrip(b"\0")
                if not packed:
                    return 0
                self._stream = lzma.LZMADecompressor()
            elif not self._stream.needs_input:
                packed = b""
            elif not (packed := self._content.read(2**16)):
                raise EOFError("the compressed file ended before its last stream did")
            unpacked = self._stream.decompress(packed, len(buffer))
        buffer[: len(unpacked)] = unpacked
        return len(unpacked)


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "zstd": _zstd,
    "xz": lambda content: io.BufferedReader(_Xz(content), 2**16),
    **{name: partial(pa.CompressedInputStream, compression=name) for name in ("bz2", "lz4")},
}
