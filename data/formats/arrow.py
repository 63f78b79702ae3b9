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

    position = 0.0

    def texts() -> Iterator[str]:
        nonlocal position
        if content.peek().startswith(_FILE_MAGIC):
            reader = pa.ipc.open_file(content)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(content)
        if column not in reader.schema.names:
            raise DataError(no_such_column(column, reader.schema.names))
        for batch in batches:
            start, size = position, content.tell() - position
            for number, value in enumerate(batch.column(column), start=1):
                position = start + size * number / len(batch)
                if text := checked(value.as_py(), column, "a row"):
                    yield text

    return Scan(texts(), lambda: position)
