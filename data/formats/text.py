"""All text formats are decoded and checked here. Plain text is cut into passages or lines."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile

MAX_DOCUMENT_CHARACTERS = 2**24  # FineWeb's longest document has 381,395 tokens
MAX_LINE_CHARACTERS = 8 * MAX_DOCUMENT_CHARACTERS  # room for JSON's escapes and other fields
_PASSAGE_CHARACTERS = 2**13
READ_BYTES = 2**23

Records = Iterator[tuple[str, Any]]  # where each document is, as in "line 3", and its text
ReadRecords = Callable[[IO[str], DataSettings], Records]


def checked(text: Any, column: str, where: str) -> str | None:
    """Return a record's text, or None where it has none."""
    if text is None or text != text:  # pandas writes a missing value as NaN
        return None
    if not isinstance(text, str):
        raise DataError(f"{where}: {column!r} holds {type(text).__name__}, not text")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise DataError(f"{where}: a document is over {MAX_DOCUMENT_CHARACTERS:,} characters")
    return None if not text or text.isspace() else text


def no_such_column(column: str, columns: list[str]) -> str:
    names = ", ".join(repr(name[:60]) for name in columns[:40])
    return f"there is no column {column!r}; set data.column to one of: {names}"


def read_texts(file: SourceFile, settings: DataSettings, read: ReadRecords) -> Iterator[str]:
    """Yield the same texts whatever the file's byte-order mark, line ends and compression."""
    buffer_size = min(READ_BYTES, file.size + 1)
    content: Any = io.BufferedReader(file.open(settings.outage_minutes), buffer_size)
    if file.compression:  # Arrow's decoder, as `zstandard` takes a truncated file for a whole one
        content = pa.CompressedInputStream(content, file.compression)
    # Bad bytes are let through to `read_lines`, which knows the line that they are on.
    with io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape") as stream:
        found = read(stream, settings)
        yield from filter(None, (checked(text, settings.column, where) for where, text in found))


def records(stream: IO[str], settings: DataSettings) -> Records:
    lines = read_lines(stream)
    if settings.text_documents == "passages":
        return _passages(lines)
    return ((f"line {number}", line.rstrip("\n")) for number, line in enumerate(lines, 1))


def read_lines(stream: IO[str], start: str = "") -> Iterator[str]:
    number = 0
    while line := start + stream.readline(MAX_LINE_CHARACTERS):
        number, start = number + 1, ""
        if len(line) >= MAX_LINE_CHARACTERS:
            raise DataError(f"line {number} is over {MAX_LINE_CHARACTERS:,} characters")
        try:
            line.encode()
        except UnicodeEncodeError:
            raise DataError(f"line {number} is not UTF-8; save the file as UTF-8") from None
        if "\0" in line[:2]:
            raise DataError(f"line {number} has a NUL byte, as UTF-16 does; save the file as UTF-8")
        yield line


def _passages(lines: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Cut running text at line ends, so that one long file can be shuffled and held out from."""
    passage: list[str] = []
    length = number = 0
    for number, line in enumerate(lines, start=1):
        if length >= _PASSAGE_CHARACTERS:
            yield f"line {number - 1}", "".join(passage).rstrip()
            passage, length = [], 0
        if passage or not line.isspace():
            passage.append(line)
            length += len(line)
    yield f"line {number}", "".join(passage).rstrip()
