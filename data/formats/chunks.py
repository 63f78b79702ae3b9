"""Every file is read as chunks: bounded runs of documents that can be fetched on their own."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..cache import cached
from ..errors import CacheError, DataError, Outage
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer, Tokens
from . import parquet
from .text import ReadRecords, read_texts

log = logging.getLogger(__name__)

# Stored cursors depend on where chunks are cut, so these two numbers are part of the format.
_CHUNK_DOCUMENTS = 1000
_CHUNK_CHARACTERS = 2**21

_IN_MEMORY_BYTES = 2**18  # a smaller file is not worth a place in the cache

Parts = Iterable[tuple[int, Callable[[], list[Tokens]]]]  # each chunk's size, and how to fetch it
_TextParts = list[tuple[int, Callable[[], list[str]]]]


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
    except (CacheError, Outage):
        raise
    except Exception as error:  # each decoder and file system has errors of its own
        raise DataError(f"{file.path}: {error}") from error


@dataclass(frozen=True)
class Format:
    parts: Callable[[SourceFile, DataSettings, Tokenizer], Parts]
    needs_seeking: bool = False  # if so, its files cannot be compressed

    def cut(self, file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> list[Chunk]:
        with _blaming(file):
            parts = list(self.parts(file, settings, tokenizer))
        total = sum(size for size, _ in parts) or 1
        return [
            Chunk(file, number, file.size * size / total, fetch)
            for number, (size, fetch) in enumerate(parts)
        ]


def text_format(records: ReadRecords) -> Format:
    """Make a format of a function that reads decoded text from front to back."""

    def parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts:
        texts = partial(read_texts, file, settings, records)
        if file.size > _IN_MEMORY_BYTES:
            return _tokenized(_indexed(texts, file, settings), tokenizer)
        return _tokenized(
            [(sum(map(len, each)), each.copy) for each in _bounded(texts())], tokenizer
        )

    return Format(parts)


def parquet_parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts:
    """Take the row groups as chunks, unless they are too large to shuffle in memory."""
    groups = parquet.RowGroups(partial(file.open, settings.outage_minutes), settings.column)
    parts = groups.parts() if groups.are_bounded() else _indexed(groups.all_texts, file, settings)
    return _tokenized(parts, tokenizer)


def _tokenized(parts: _TextParts, tokenizer: Tokenizer) -> Parts:
    def encoded(texts: Callable[[], list[str]]) -> list[Tokens]:
        return tokenizer.encode(texts())

    return [(size, partial(encoded, texts)) for size, texts in parts]


def _indexed(
    texts: Callable[[], Iterator[str]], file: SourceFile, settings: DataSettings
) -> _TextParts:
    """Read the texts once into a cached parquet file, whose chunks are cut by content alone.

    Text has no index, and compressed text cannot be entered midway.
    """

    def write(path: Path) -> None:
        if file.size > 2**26:
            log.warning("indexing %s (%.1f GB), once on this machine", file.name, file.size / 1e9)
        schema = pa.schema({"text": pa.string()})
        with parquet.writer(path, schema, "zstd") as writer:
            for chunk in _bounded(texts()):
                writer.write_table(pa.table({"text": chunk}, schema))

    key = repr((file.path, file.stamp, settings.column, settings.text_documents))
    held_open = pa.OSFile(str(cached("pieces", key, write)))
    return parquet.RowGroups(lambda: held_open, "text").parts()


def _bounded(texts: Iterator[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if len(chunk) == _CHUNK_DOCUMENTS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
