"""A corpus gives its documents in a shuffled order that can be entered anywhere.

An epoch shuffles the files and deals them into file groups. A group's chunks are shuffled and dealt
into blocks, and a block's documents are shuffled. So any place in the order is reached by reading
one group's indexes and one block, however large the source is.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..formats import cut
from ..formats.chunks import Chunk
from ..network import cancelling_pool
from ..seeding import SeededGenerator
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..sources.listing import Source
from ..tokenizer import Tokenizer, Tokens

T = TypeVar("T")
Origins = NDArray[np.object_]  # (documents, 3): the file, the chunk, and the place in the chunk

# Stored cursors depend on both.
_GROUP_FILES = 16
_BLOCK_CHUNKS = 16

_CONNECTIONS = 4


@dataclass(frozen=True)
class Block:
    group: int
    number: int
    documents: list[Tokens]
    origins: Origins
    share: float  # of the whole source, estimated from sizes


def _shuffled(items: Sequence[T], *key: int) -> list[T]:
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
        return cut(file, self.settings, self.tokenizer)

    def blocks(
        self, *key: int, group: int = 0, block: int = 0, look_ahead: bool = False
    ) -> Generator[Block, None, None]:
        """Yield one epoch's blocks in the order that the key gives, from a block onwards.

        With `look_ahead`, the next block is read and the next group opened in the meantime.
        """
        groups = _dealt(_shuffled(self.source.files, *key), _GROUP_FILES)
        with cancelling_pool(_CONNECTIONS) as readers, cancelling_pool(1) as scout:
            scouted: list[Future[list[Chunk]]] = []
            for number in range(group, len(groups)):
                wait(scouted)  # whatever failed there is tried again here
                chunks = list(chain.from_iterable(readers.map(self.chunks, groups[number])))
                if look_ahead and number + 1 < len(groups):
                    scouted = [scout.submit(self.chunks, file) for file in groups[number + 1]]
                blocks = _dealt(_shuffled(chunks, *key, number), _BLOCK_CHUNKS)
                first = block if number == group else 0
                reads = (readers.map(Chunk.documents, each) for each in blocks[first:])
                for index, read in enumerate(_one_ahead(reads) if look_ahead else reads, first):
                    yield self._block(blocks[index], list(read), key, number, index)

    def _block(
        self,
        chunks: list[Chunk],
        read: list[list[Tokens]],
        key: Sequence[int],
        group: int,
        number: int,
    ) -> Block:
        documents = list(chain.from_iterable(read))
        origins = np.empty((len(documents), 3), object)
        counts = [len(each) for each in read]
        labels = np.array([(self._names[each.file.path], each.number) for each in chunks], object)
        origins[:, :2] = labels.repeat(counts, axis=0)
        origins[:, 2] = np.concatenate([np.arange(count) for count in counts])
        order = SeededGenerator(*key, group, number).permutation(len(documents))
        share = sum(chunk.stored_bytes for chunk in chunks) / self._bytes
        return Block(group, number, [documents[i] for i in order], origins[order], share)
