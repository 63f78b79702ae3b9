"""A CSV or TSV file has a header, and a document in each row."""

import csv
from typing import IO

from ..errors import DataError
from ..settings import DataSettings
from .text import MAX_LINE_CHARACTERS, Records, no_such_column, read_lines


def records(stream: IO[str], settings: DataSettings) -> Records:
    lines, column = read_lines(stream), settings.column
    csv.field_size_limit(MAX_LINE_CHARACTERS)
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
