"""A JSON file has a document on each line, or in each item of one array.

The two need a parser each. pydantic's is the faster, and takes the NaN that pandas writes, but it
cannot stream an array. ijson can, but does not know which line it is on.
"""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import ijson
import pydantic_core

from ..errors import DataError
from ..settings import DataSettings
from .text import MAX_LINE_CHARACTERS, Records, no_such_column, read_lines

_MAX_DEPTH = 200  # as in pydantic's parser
# An escaped backslash, a whole pair of surrogates, or else half of one.
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def _mended(text: str) -> str:
    """Read half an emoji, as cutting a string in JavaScript leaves one, as U+FFFD."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)


def records(stream: IO[str], settings: DataSettings) -> Records:
    """Read JSON Lines or one array, by the first character: both are often named `.json`."""
    blank_lines, column = 0, settings.column
    while (first := stream.read(1)).isspace():
        blank_lines += first == "\n"
    if first == "[":  # under version 1, its parser reads some halves as `?`
        found = _array(stream, _mended if settings.version > 1 else str)
    else:
        found = _json_lines(read_lines(stream, first), blank_lines)
    for where, record in found:
        if not isinstance(record, dict):
            yield where, record
        elif column in record:
            yield where, record[column]
        else:
            raise DataError(f"{where}: {no_such_column(column, list(record))}")


def _json_lines(lines: Iterator[str], skipped: int) -> Records:
    for number, line in enumerate(lines, start=skipped + 1):
        if not line.isspace():
            try:
                record = _parsed(line)
            except ValueError as error:
                reason = str(error).replace(" at line 1 ", " at ").partition(" at line 2")[0]
                raise DataError(f"line {number} is not one whole JSON value: {reason}") from None
            yield f"line {number}", record


def _parsed(line: str) -> Any:
    try:
        return pydantic_core.from_json(line, cache_strings="keys")
    except ValueError:
        return pydantic_core.from_json(_mended(line), cache_strings="keys")


def _array(stream: IO[str], mend: Callable[[str], str]) -> Records:
    """Yield the items of an array whose opening bracket has been read."""
    # By events, as `ijson.items` takes time that is quadratic in the depth.
    item, number, depth = ijson.ObjectBuilder(), 1, 0
    try:
        for event, value in _events(stream, mend):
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


def _events(stream: IO[str], mend: Callable[[str], str]) -> Iterator[tuple[str, Any]]:
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, use_float=True)
    parser.send(b"[")
    events.clear()
    unfinished = 0  # the parser rescans an unfinished string with each chunk, so chunks grow
    held = ""  # what follows a chunk's last quote, space or comma, which may end within an escape
    while chunk := held + (more := stream.read(max(2**16, unfinished))):
        cut = max(map(chunk.rfind, '" ,')) + 1 if more else len(chunk)
        chunk, held = chunk[:cut], chunk[cut:]
        try:
            if chunk:
                parser.send(mend(chunk).encode())
        finally:
            yield from events  # those before an error too, so that it is placed right
        unfinished = 0 if events else unfinished + len(more)
        if unfinished >= MAX_LINE_CHARACTERS:
            raise ijson.JSONError(f"a value is over {MAX_LINE_CHARACTERS:,} characters")
        events.clear()
    parser.close()
