"""Parquet row groups are read one at a time, by range, and their checksums verified."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow.parquet as pq

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from .text import Scan, checked, no_such_column

# Stored cursors depend on both, as larger row groups are cut up.
_MAX_ROW_GROUP_BYTES = 2**24
_MAX_ROW_GROUP_ROWS = 100_000

TextParts = list[tuple[int, Callable[[], list[str]]]]  # each chunk's size, and how to fetch it


def writer(out: Any, schema: Any, compression: str) -> Any:
    return pq.ParquetWriter(
        out,
        schema,
        compression=compression,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )


def reader(file: Any, footer: Any, buffer_size: int = 0) -> Any:
    return pq.ParquetFile(
        file,
        metadata=footer,
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
    )


class RowGroups:
    """This reads one column. The footer is fetched once, and a row group is one request."""

    def __init__(self, open_file: Callable[[], Any], column: str) -> None:
        self._open_file, self._column = open_file, column
        self._footer = pq.read_metadata(open_file())
        leaves = [leaf.path for leaf in self._footer.schema]
        if column not in leaves:
            schema = self._footer.schema.to_arrow_schema()
            if column in schema.names:
                raise DataError(f"{column!r} holds {schema.field(column).type}, not text")
            raise DataError(no_such_column(column, schema.names))
        groups = map(self._footer.row_group, range(self._footer.num_row_groups))
        self._chunks = [group.column(leaves.index(column)) for group in groups]

    def are_bounded(self) -> bool:
        return all(
            chunk.total_uncompressed_size <= _MAX_ROW_GROUP_BYTES
            and chunk.num_values <= _MAX_ROW_GROUP_ROWS
            for chunk in self._chunks
        )

    def parts(self) -> TextParts:
        return [
            (chunk.total_uncompressed_size, partial(self._read, group))
            for group, chunk in enumerate(self._chunks)
        ]

    def scan(self, size: int, buffer_size: int) -> Scan:
        """Read page by page, so that a large row group is neither waited for nor held."""
        rows = 0

        def texts() -> Iterator[str]:
            nonlocal rows
            file = reader(self._open_file(), self._footer, buffer_size)
            for batch in file.iter_batches(64, columns=[self._column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    rows += 1
                    if text := checked(value, self._column, "a row"):
                        yield text

        return Scan(texts(), lambda: size * rows / self._footer.num_rows)

    def _read(self, group: int) -> list[str]:
        file = reader(self._open_file(), self._footer)
        table = file.read_row_group(group, [self._column], use_threads=False)
        values, where = table.column(0).to_pylist(), f"row group {group}"
        return [text for value in values if (text := checked(value, self._column, where))]


def scan(file: SourceFile, settings: DataSettings, buffer_size: int) -> Scan:
    groups = RowGroups(partial(file.open, settings.outage_minutes), settings.column)
    return groups.scan(file.size, buffer_size)
