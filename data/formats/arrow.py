"""This module reads the Arrow files that `datasets` saves, and Feather files."""

import io
from collections.abc import Iterator

import pyarrow as pa

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from .text import Scan, checked, no_such_column

_FILE_MAGIC = b"ARROW1"


def scan(file: SourceFile, settings: DataSettings, buffer_size: int) -> Scan:
    content, column = (
        io.BufferedReader(file.open(settings.outage_minutes), buffer_size),
        settings.column,
    )

    def texts() -> Iterator[str]:
        if content.peek().startswith(_FILE_MAGIC):
            reader = pa.ipc.open_file(content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(content)
        if column not in reader.schema.names:
            raise DataError(no_such_column(column, reader.schema.names))
        for batch in batches:
            values = (value.as_py() for value in batch.column(column))
            yield from filter(None, (checked(value, column, "a row") for value in values))

    return Scan(texts(), content.tell)
