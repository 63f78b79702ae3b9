"""The documents of a JSON, CSV or text file, front to back."""

import csv
import io
from collections.abc import Iterator
from typing import IO, Any

import ijson
import pyarrow as pa
import pydantic_core

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile

MAX_DOCUMENT_CHARACTERS = 2**24  # FineWeb's longest document has 381,395 tokens
_MAX_LINE_CHARACTERS = 8 * MAX_DOCUMENT_CHARACTERS  # room for JSON's escapes and other fields
_MAX_DEPTH = 200  # as in pydantic's parser, which reads JSON Lines
_PASSAGE_CHARACTERS = 2**13
READ_BYTES = 2**23


def checked(text: Any, column: str, where: str) -> str | None:
    """A record's text, or None where it has none."""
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


def read_texts(file: SourceFile, settings: DataSettings) -> Iterator[str]:
    """The same texts whatever the file's byte-order mark, line ends and compression."""
    buffer_size = min(READ_BYTES, file.size + 1)
    content: Any = io.BufferedReader(file.open(settings.outage_minutes), buffer_size)
    if file.compression:  # Arrow's decoder, as `zstandard` takes a truncated file for a whole one
        content = pa.CompressedInputStream(content, file.compression)
    # Bad bytes are let through to `_lines`, which knows the line that they are on.
    with io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape") as stream:
        if file.format == "json":
            found = _json(stream, settings.column)
        elif file.format == "csv":
            found = _csv(_lines(stream), settings.column)
        elif settings.text_documents == "lines":
            found = ((f"line {n}", line.rstrip("\n")) for n, line in enumerate(_lines(stream), 1))
        else:
            found = _passages(_lines(stream))
        yield from filter(None, (checked(text, settings.column, where) for where, text in found))


def _lines(stream: IO[str], start: str = "") -> Iterator[str]:
    number = 0
    while line := start + stream.readline(_MAX_LINE_CHARACTERS):
        number, start = number + 1, ""
        if len(line) >= _MAX_LINE_CHARACTERS:
            raise DataError(f"line {number} is over {_MAX_LINE_CHARACTERS:,} characters")
        try:
            line.encode()
        except UnicodeEncodeError:
            raise DataError(f"line {number} is not UTF-8; save the file as UTF-8") from None
        if "\0" in line[:2]:
            raise DataError(f"line {number} has a NUL byte, as UTF-16 does; save the file as UTF-8")
        yield line


def _passages(lines: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Running text, cut at line ends so that one long file can be shuffled and held out from."""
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


def _json(stream: IO[str], column: str) -> Iterator[tuple[str, Any]]:
    """JSON Lines or one array, by the first character: both are often named `.json`."""
    blank_lines = 0
    while (first := stream.read(1)).isspace():
        blank_lines += first == "\n"
    records = _array(stream) if first == "[" else _json_lines(_lines(stream, first), blank_lines)
    for where, record in records:
        if not isinstance(record, dict):
            yield where, record
        elif column in record:
            yield where, record[column]
        else:
            raise DataError(f"{where}: {no_such_column(column, list(record))}")


def _json_lines(lines: Iterator[str], skipped: int) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=skipped + 1):
        if not line.isspace():
            try:
                record = pydantic_core.from_json(line, cache_strings="keys")
            except ValueError as error:
                reason = str(error).replace(" at line 1 ", " at ").partition(" at line 2")[0]
                raise DataError(f"line {number} is not one whole JSON value: {reason}") from None
            yield f"line {number}", record


def _array(stream: IO[str]) -> Iterator[tuple[str, Any]]:
    """The items of an array whose opening bracket has been read."""
    # By events, as `ijson.items` takes time that is quadratic in the depth.
    item, number, depth = ijson.ObjectBuilder(), 1, 0
    try:
        for event, value in _events(stream):
            depth += event.startswith("start_") - event.startswith("end_")
            if depth > _MAX_DEPTH:
                raise DataError(f"item {number} is nested over {_MAX_DEPTH} deep")
            if depth >= 0:
                item.event(event, value)
            if depth == 0:
                yield f"item {number}", item.value
                item, number = ijson.ObjectBuilder(), number + 1
    except UnicodeError:
        raise DataError("it is not UTF-8; save the file as UTF-8") from None
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0]
        raise DataError(f"the JSON array breaks at item {number}: {reason}") from None


def _events(stream: IO[str]) -> Iterator[tuple[str, Any]]:
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, use_float=True)
    parser.send(b"[")
    events.clear()
    unfinished = 0  # the parser rescans an unfinished string with each chunk, so chunks grow
    while chunk := stream.read(max(2**16, unfinished)):
        try:
            parser.send(chunk.encode())
        finally:
            yield from events  # those before an error too, so that it is placed right
        unfinished = 0 if events else unfinished + len(chunk)
        if unfinished >= _MAX_LINE_CHARACTERS:
            raise ijson.JSONError(f"a value is over {_MAX_LINE_CHARACTERS:,} characters")
        events.clear()
    parser.close()


def _csv(lines: Iterator[str], column: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_MAX_LINE_CHARACTERS)
    skipped, first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if not first:
        return
    # The delimiter is the one under which the header has the column.
    headers = {
        each: [*map(str.strip, next(csv.reader([first], delimiter=each, skipinitialspace=True)))]
        for each in ",;\t|"
    }
    delimiter = max(headers, key=lambda each: (column in headers[each], len(headers[each])))
    header = headers[delimiter]
    if column not in header:
        raise DataError(f"line {skipped}: {no_such_column(column, header)}")
    if header.count(column) > 1:
        raise DataError(f"line {skipped} has two columns named {column!r}")
    index = header.index(column)
    # A space after each delimiter is layout if the header has it too, and else part of the text.
    is_spaced = first.count(f"{delimiter} ") == len(header) - 1 > 0
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in rows:
            where = f"line {skipped + rows.line_num}"
            if not any(field.strip() for field in row):
                continue
            if len(row) <= index or any(row[len(header) :]):
                raise DataError(
                    f"{where} has {len(row)} fields and the header has {len(header)}; "
                    f"a text with {delimiter!r} or a line break in it needs quotes"
                )
            yield where, row[index]
    except csv.Error as error:
        raise DataError(f"line {skipped + rows.line_num}: {error}") from None
