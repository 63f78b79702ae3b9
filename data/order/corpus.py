"""A corpus gives its documents in a shuffled order that can be entered anywhere.

An epoch shuffles the files and deals them into file groups. A group's chunks are shuffled and dealt
into blocks, and a block's documents are shuffled. So any place in the order is reached by reading
one group's indexes and one block, however large the source is.

A source that is streamed has no indexes to wait for. Its blocks take the next chunks of each file.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from typing import TypeVar

import numpy as np
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

from ..formats import FORMATS
from ..formats.chunks import Chunk, Documents
from ..network import cancelling_pool
from ..seeding import SeededGenerator
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..sources.listing import Source
from ..tokenizer import Tokenizer, Tokens
from .overlap import Remains

T = TypeVar("T")
Origins = NDArray[np.object_]  # (documents, 3): the file, the chunk, and the place in the chunk

# Stored cursors depend on both.
_GROUP_FILES = 16
_BLOCK_CHUNKS = 16

CONNECTIONS = 4
# Up to so much is indexed before the first step, for the better shuffle that an index allows.
_MOST_INDEXED_ON_DISK, _MOST_INDEXED_REMOTELY = 2**30, 2**28


@dataclass(frozen=True)
class Block:
    group: int
    number: int
    documents: list[Tokens]
    origins: Origins
    share: float  # of the whole source, estimated from sizes
    text_bytes: list[int] | None  # of each document, where that is known and none is cut


def shuffled(items: Sequence[T], *key: int) -> list[T]:
    return [items[index] for index in SeededGenerator(*key).permutation(len(items))]


def _dealt(items: list[T], most: int) -> list[list[T]]:
    """Deal the items into as few groups as hold them, evenly, so that none is a poor mix."""
    count = -(-len(items) // most)
    return [items[start::count] for start in range(count)]


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    return (item for item, _ in pairwise(chain(items, [None])))  # type: ignore[misc]


class Corpus:
    def __init__(self, source: Source, settings: DataSettings, tokenizer: Tokenizer) -> None:
        if source.shard_index:
            source.shard_index.check_fits(settings, tokenizer)
        self.source, self.settings, self.tokenizer = source, settings, tokenizer
        self._bytes = sum(file.size for file in source.files)
        # The names in the record, which for token shards are those of the text.
        pairs = zip(source.files, source.record.files, strict=True)
        self._names = {file.path: recorded.name for file, recorded in pairs}
        # This group and the next. A source of one group is thus opened only once.
        self.chunks = lru_cache(2 * _GROUP_FILES)(self._chunks)

    def _chunks(self, file: SourceFile) -> list[Chunk]:
        return FORMATS[file.suffix].cut(file, self.settings, self.tokenizer)

    def stream(self, file: SourceFile, first: int = 0) -> Iterator[Chunk]:
        return FORMATS[file.suffix].stream(file, self.settings, self.tokenizer, first)

    @cached_property
    def is_streamed(self) -> bool:
        """Say whether files are read from front to back, by `data.stream` or by their size."""
        settings, files = self.settings, self.source.files
        if settings.stream != "auto" or settings.version == 1:
            return settings.stream == "always"
        is_local = isinstance(files[0].fs, LocalFileSystem)
        most = _MOST_INDEXED_ON_DISK if is_local else _MOST_INDEXED_REMOTELY
        if self._bytes <= most:
            return False
        firsts = {file.suffix: file for file in reversed(files)}  # one speaks for its kind
        indexed = {
            kind
            for kind, file in firsts.items()
            if FORMATS[kind].has_index(file, settings, self.tokenizer)
        }
        return sum(file.size for file in files if file.suffix not in indexed) > most

    def blocks(
        self,
        *key: int,
        group: int = 0,
        block: int = 0,
        look_ahead: bool = False,
        cut: Callable[[list[Tokens]], Remains] = lambda _: {},
    ) -> Generator[Block, None, None]:
        """Yield one epoch's blocks in the order that the key gives, from a block onwards.

        With `look_ahead`, the next block is read and the next files are indexed in the meantime.
        `cut` says what remains of a chunk's documents, where they are not wanted whole.
        """

        def read(chunk: Chunk) -> tuple[Chunk, Documents, Remains]:
            documents = chunk.read(with_bytes=not look_ahead)  # training has no use for them
            return chunk, documents, cut(documents.tokens)

        groups = _dealt(shuffled(self.source.files, *key), _GROUP_FILES)
        with cancelling_pool(CONNECTIONS) as readers, cancelling_pool(1) as scout:
            scouted: list[Future[list[Chunk]]] = []
            for number in range(group, len(groups)):
                files, first = groups[number], block if number == group else 0
                following = [*chain.from_iterable(groups[number + 1 : number + 2])]
                if self.is_streamed:
                    blocks, following = (
                        self._in_file_order(files, first, readers),
                        files + following,
                    )
                else:
                    wait(scouted)  # whatever failed there is tried again here
                    chunks = [*chain.from_iterable(readers.map(self.chunks, files))]
                    blocks = iter(_dealt(shuffled(chunks, *key, number), _BLOCK_CHUNKS)[first:])
                reads = (readers.map(read, each) for each in blocks)
                for index, done in enumerate(_one_ahead(reads) if look_ahead else reads, first):
                    yield self._block(list(done), key, number, index)
                    if look_ahead and index == first:
                        scouted = [scout.submit(self.chunks, file) for file in following]

    def _in_file_order(
        self, files: list[SourceFile], first: int, readers: Executor
    ) -> Iterator[list[Chunk]]:
        each = _BLOCK_CHUNKS // len(files)
        streams = [self.stream(file, first * each) for file in files]
        while chunks := [*chain(*readers.map(lambda stream: [*islice(stream, each)], streams))]:
            yield chunks

    def _block(
        self,
        read: list[tuple[Chunk, Documents, Remains]],
        key: Sequence[int],
        group: int,
        number: int,
    ) -> Block:
        documents: list[Tokens] = []
        remains: Remains = {}
        for _, (tokens, _), left in read:
            remains |= {len(documents) + place: pieces for place, pieces in left.items()}
            documents += tokens
        origins = np.empty((len(documents), 3), object)
        counts = [len(each.tokens) for _, each, _ in read]
        labels = np.array([(self._names[each.file.path], each.number) for each, *_ in read], object)
        origins[:, :2] = labels.repeat(counts, axis=0)
        origins[:, 2] = np.concatenate([np.arange(count) for count in counts])
        order = SeededGenerator(*key, group, number).permutation(len(documents))
        pieces = [remains[at] if at in remains else documents[at : at + 1] for at in order]
        sizes = [size for _, each, _ in read for size in each.text_bytes or ()]
        return Block(
            group,
            number,
            [*chain.from_iterable(pieces)],
            origins[np.repeat(np.array(order, int), [*map(len, pieces)])],
            sum(chunk.stored_bytes for chunk, *_ in read) / self._bytes,
            [sizes[at] for at in order] if len(sizes) == len(order) and not remains else None,
        )
