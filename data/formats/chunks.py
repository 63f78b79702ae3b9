"""Every file is read as chunks: bounded runs of documents that can be fetched on their own."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, count, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..cache import cached, is_cached
from ..errors import CacheError, DataError, Outage
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer, Tokens
from . import parquet
from .text import READ_BYTES, ReadRecords, Scan, scan_text

log = logging.getLogger(__name__)

# Stored cursors depend on where chunks are cut, so these two numbers are part of the format.
_CHUNK_DOCUMENTS = 1000
_CHUNK_CHARACTERS = 2**21

_IN_MEMORY_BYTES = 2**18  # a smaller file is not worth a place in the cache
_IN_MEMORY_CHUNKS = 8  # unless it unpacks to more than this
_STREAM_BYTES = 2**20  # a request of a stream, of which many are open at once


class Documents(NamedTuple):
    tokens: list[Tokens]
    text_bytes: list[int] | None = None  # of each one's text, where that is known


class Fetched(NamedTuple):
    tokens: list[Tokens]
    text_bytes: Iterable[int] | None = None  # which may be counted only once it is asked for


Parts = Iterable[tuple[int, Callable[[], Fetched]]]  # each chunk's size, and how to fetch it


@dataclass(frozen=True)
class Chunk:
    file: SourceFile
    number: int
    stored_bytes: float  # its share of the file, for estimating a source's tokens
    fetch: Callable[[], Fetched]

    def read(self, with_bytes: bool = True) -> Documents:
        """Return the documents that have any tokens."""
        with _blaming(self.file):
            tokens, text_bytes = self.fetch()
        has_any = [len(document) > 0 for document in tokens]
        return Documents(
            list(compress(tokens, has_any)),
            list(compress(text_bytes, has_any)) if with_bytes and text_bytes is not None else None,
        )

    def documents(self) -> list[Tokens]:
        return self.read(with_bytes=False).tokens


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
    """A format gives a file's parts by the file's own index, or else scans it from the front."""

    parts: Callable[[SourceFile, DataSettings, Tokenizer], Parts | None] = lambda *_: None
    scan: Callable[[SourceFile, DataSettings, int], Scan] | None = None  # so many bytes at a time
    needs_seeking: bool = False  # if so, its files cannot be compressed

    def has_index(self, file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> bool:
        with _blaming(file):
            return not self.scan or self.parts(file, settings, tokenizer) is not None

    def cut(self, file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> list[Chunk]:
        """Return all of a file's chunks. One with no index is first read to its end."""
        with _blaming(file):
            parts = self.parts(file, settings, tokenizer)
            if parts is None:
                parts = _tokenized(self._scanned(file, settings), tokenizer)
            parts = list(parts)
        total = sum(size for size, _ in parts) or 1
        return [
            Chunk(file, number, file.size * size / total, fetch)
            for number, (size, fetch) in enumerate(parts)
        ]

    def stream(
        self, file: SourceFile, settings: DataSettings, tokenizer: Tokenizer, first: int = 0
    ) -> Iterator[Chunk]:
        """Yield the same chunks from `first` on, each as soon as it has been read."""
        number, position = 0, 0.0
        if self.scan and not self.has_index(file, settings, tokenizer):
            with _blaming(file):
                scan = self.scan(file, settings, _STREAM_BYTES)
                chunks = _bounded(scan.texts, settings)
                for number in count():
                    if is_cached("pieces", _key(file, settings)):
                        break
                    if (texts := next(chunks, None)) is None:
                        return
                    before, position = position, scan.position()
                    if number >= first:
                        fetch = partial(_encoded, texts.copy, tokenizer)
                        yield Chunk(file, number, position - before, fetch)
        yield from self.cut(file, settings, tokenizer)[max(first, number) :]

    def _scanned(self, file: SourceFile, settings: DataSettings) -> parquet.TextParts:
        """Read the texts once into a cached parquet file, whose chunks are cut by content alone.

        Text has no index, and compressed text cannot be entered midway.
        """

        def chunks() -> Iterator[list[str]]:
            assert self.scan
            return _bounded(self.scan(file, settings, READ_BYTES).texts, settings)

        def write(path: Path) -> None:
            if file.size > 2**26:
                log.warning(
                    "indexing %s (%.1f GB), once on this machine", file.name, file.size / 1e9
                )
            schema = pa.schema({"text": pa.string()})
            with parquet.writer(path, schema, "zstd") as writer:
                for chunk in chunks():
                    writer.write_table(pa.table({"text": chunk}, schema))

        if file.size <= _IN_MEMORY_BYTES and not is_cached("pieces", _key(file, settings)):
            few = list(islice(chunks(), _IN_MEMORY_CHUNKS + 1))
            if len(few) <= _IN_MEMORY_CHUNKS:
                return [(sum(map(len, each)), each.copy) for each in few]
        held_open = pa.OSFile(str(cached("pieces", _key(file, settings), write)))
        return parquet.RowGroups(lambda: held_open, "text").parts()


def _key(file: SourceFile, settings: DataSettings) -> str:
    how = settings.column, settings.text_documents, settings.separator, settings.version
    return repr((file.path, file.stamp, how))


def text_format(records: ReadRecords) -> Format:
    """Make a format of a function that reads decoded text from front to back."""
    return Format(scan=partial(scan_text, records))


def parquet_parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts | None:
    """Take the row groups as chunks, unless they are too large to shuffle in memory."""
    groups = parquet.RowGroups(partial(file.open, settings.outage_minutes), settings.column)
    return _tokenized(groups.parts(), tokenizer) if groups.are_bounded() else None


def _tokenized(parts: parquet.TextParts, tokenizer: Tokenizer) -> Parts:
    return [(size, partial(_encoded, texts, tokenizer)) for size, texts in parts]


def _encoded(read: Callable[[], list[str]], tokenizer: Tokenizer) -> Fetched:
    texts = read()
    return Fetched(tokenizer.encode(texts), (len(text.encode()) for text in texts))


def _bounded(texts: Iterator[str], settings: DataSettings) -> Iterator[list[str]]:
    if settings.version > 1:  # or a block of the longest documents would take gigabytes
        most = _CHUNK_CHARACTERS
        pieces = (text[at : at + most] for text in texts for at in range(0, len(text), most))
        texts = (piece for piece in pieces if not piece.isspace())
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
