"""All text formats are decoded and checked here. Plain text is cut into passages or lines."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import USUAL_ENDS
from .compression import DECOMPRESSORS

MAX_DOCUMENT_CHARACTERS = 2**24  # FineWeb's longest document has 381,395 tokens
MAX_LINE_CHARACTERS = 8 * MAX_DOCUMENT_CHARACTERS  # room for JSON's escapes and other fields
_PASSAGE_CHARACTERS = 2**13
_SEPARATED_CHARACTERS = 2**20  # the same, once a file has shown that it has separators
_READ_CHARACTERS = 2**22
READ_BYTES = 2**23

Records = Iterator[tuple[str, Any]]  # where each document is, as in "line 3", and its text
ReadRecords = Callable[[IO[str], DataSettings], Records]


class Scan(NamedTuple):
    texts: Iterator[str]
    position: Callable[[], float]  # how many of the stored bytes those so far have taken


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


def scan_text(
    read: ReadRecords, file: SourceFile, settings: DataSettings, buffer_size: int
) -> Scan:
    """Give the same texts whatever the file's byte-order mark, line ends and compression."""
    stored = io.BufferedReader(file.open(settings.outage_minutes), min(buffer_size, file.size + 1))

    def texts() -> Iterator[str]:
        content = DECOMPRESSORS[file.compression](stored) if file.compression else stored
        # Bad bytes are let through to `read_lines`, which knows the line that they are on.
        with io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape") as stream:
            for where, value in read(stream, settings):
                if text := checked(value, settings.column, where):
                    yield text

    return Scan(texts(), lambda: file.size if stored.closed else stored.tell())


def records(stream: IO[str], settings: DataSettings) -> Records:
    usual = USUAL_ENDS if settings.version > 1 else ()
    lines, separators = read_lines(stream), {settings.separator} if settings.separator else {*usual}
    if settings.text_documents == "passages":
        return _passages(lines, separators)
    kept = (
        (number, line) for number, line in enumerate(lines, 1) if line.strip() not in separators
    )
    return ((f"line {number}", line.rstrip("\n")) for number, line in kept)


def read_lines(stream: IO[str], start: str = "") -> Iterator[str]:
    number = 0
    while line := start + stream.readline(_READ_CHARACTERS):
        number, start = number + 1, ""
        if len(line) >= _READ_CHARACTERS:
            line = _whole_line(line, stream, number)
        try:
            line.encode()
        except UnicodeEncodeError:
            raise DataError(f"line {number} is not UTF-8; save the file as UTF-8") from None
        if "\0" in line[:2]:
            raise DataError(f"line {number} has a NUL byte, as UTF-16 does; save the file as UTF-8")
        yield line


def _whole_line(start: str, stream: IO[str], number: int) -> str:
    """Read on in pieces, as one call would hold a line that is too long twice over."""
    pieces = [start]
    while not pieces[-1].endswith("\n") and (piece := stream.readline(_READ_CHARACTERS)):
        pieces.append(piece)
        if sum(map(len, pieces)) >= MAX_LINE_CHARACTERS:
            raise DataError(f"line {number} is over {MAX_LINE_CHARACTERS:,} characters")
    return "".join(pieces)


def _passages(lines: Iterator[str], separators: set[str]) -> Iterator[tuple[str, str]]:
    """Cut at separators, and at line ends so that a long file can be shuffled and held out from."""
    passage: list[str] = []
    length, number, most = 0, 0, _PASSAGE_CHARACTERS
    for number, line in enumerate(lines, start=1):
        if (is_separator := line.strip() in separators) or length >= most:
            yield f"line {number - 1}", "".join(passage).rstrip()
            passage, length = [], 0
        if is_separator:
            most = _SEPARATED_CHARACTERS
        elif passage or not line.isspace():
            passage.append(line)
            length += len(line)
    yield f"line {number}", "".join(passage).rstrip()
