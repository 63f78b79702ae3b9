"""Any file as a list of pieces: bounded runs of documents that can be read on their own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..cache import cached
from ..errors import DataError, Outage
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer, Tokens
from . import llmc, parquet, shards
from .text import READ_BYTES, checked, no_such_column, read_texts

log = logging.getLogger(__name__)

# Stored cursors depend on where pieces are cut, so these four numbers are part of the format.
_CHUNK_DOCUMENTS = 1000
_CHUNK_CHARACTERS = 2**21
_MAX_ROW_GROUP_BYTES = 2**24
_MAX_ROW_GROUP_ROWS = 100_000

_IN_MEMORY_BYTES = 2**18  # a smaller file is not worth a place in the cache


@dataclass(frozen=True)
class Chunk:
    file: SourceFile
    number: int
    stored_bytes: float  # its share of the file, for estimating a source's tokens
    fetch: Callable[[], list[Tokens]]

    def documents(self) -> list[Tokens]:
        with _blaming(self.file):
            return [document for document in self.fetch() if len(document)]


@contextmanager
def _blaming(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except Exception as error:  # each decoder and file system has errors of its own
        raise DataError(f"{file.path}: {error}") from error


def cut(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> list[Chunk]:
    with _blaming(file):
        if file.format == "shard":
            parts = list(shards.parts(file, settings, tokenizer))
        elif file.format == "llm.c":
            parts = list(llmc.parts(file, settings, tokenizer))
        else:
            parts = [
                (size, partial(_encoded, tokenizer, texts))
                for size, texts in _text_parts(file, settings)
            ]
    total = sum(size for size, _ in parts) or 1
    return [
        Chunk(file, number, file.size * size / total, fetch)
        for number, (size, fetch) in enumerate(parts)
    ]


def _encoded(tokenizer: Tokenizer, texts: Callable[[], list[str]]) -> list[Tokens]:
    return tokenizer.encode(texts())


def _text_parts(
    file: SourceFile, settings: DataSettings
) -> list[tuple[int, Callable[[], list[str]]]]:
    """A parquet file's row groups, or else pieces cut by content alone.

    Text has no index and compressed text cannot be entered midway, so a larger file is read once
    into a cached parquet file. So is parquet whose row groups are too large to shuffle in memory.
    """
    if file.format == "parquet":
        groups = _RowGroups(partial(file.open, settings.outage_minutes), settings.column)
        if groups.are_bounded():
            return groups.parts()
        texts = groups.all_texts()
    else:
        texts = read_texts(file, settings)
        if file.size <= _IN_MEMORY_BYTES:
            return [(sum(map(len, piece)), piece.copy) for piece in _bounded(texts)]

    def write(path: Path) -> None:
        if file.size > 2**26:
            log.warning("indexing %s (%.1f GB), once on this machine", file.name, file.size / 1e9)
        schema = pa.schema({"text": pa.string()})
        with parquet.writer(path, schema, "zstd") as writer:
            for piece in _bounded(texts):
                writer.write_table(pa.table({"text": piece}, schema))

    key = repr((file.path, file.stamp, settings.column, settings.text_documents))
    held_open = pa.OSFile(str(cached("pieces", key, write)))
    return _RowGroups(lambda: held_open, "text").parts()


def _bounded(texts: Iterator[str]) -> Iterator[list[str]]:
    piece: list[str] = []
    characters = 0
    for text in texts:
        piece.append(text)
        characters += len(text)
        if len(piece) == _CHUNK_DOCUMENTS or characters >= _CHUNK_CHARACTERS:
            yield piece
            piece, characters = [], 0
    if piece:
        yield piece


class _RowGroups:
    """One column of a parquet file. The footer is read once, and a row group is one request."""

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

    def parts(self) -> list[tuple[int, Callable[[], list[str]]]]:
        return [
            (chunk.total_uncompressed_size, partial(self._read, group))
            for group, chunk in enumerate(self._chunks)
        ]

    def all_texts(self) -> Iterator[str]:
        file = parquet.reader(self._open_file(), self._footer, READ_BYTES)
        for batch in file.iter_batches(256, columns=[self._column], use_threads=False):
            yield from self._texts(batch, "a row")

    def _read(self, group: int) -> list[str]:
        file = parquet.reader(self._open_file(), self._footer)
        table = file.read_row_group(group, [self._column], use_threads=False)
        return self._texts(table, f"row group {group}")

    def _texts(self, rows: Any, where: str) -> list[str]:
        values = rows.column(0).to_pylist()
        return [text for value in values if (text := checked(value, self._column, where))]
