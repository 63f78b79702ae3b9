"""The order of documents.

A pass shuffles the files and deals them onto *shelves*. A shelf's pieces are shuffled and dealt
into *blocks*, and a block's documents are shuffled. So any place in the order is reached by
reading one shelf's indexes and one block, however large the source is.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..formats.chunks import Chunk, cut
from ..network import cancelling_pool
from ..seeding import SeededGenerator
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..sources.listing import Source
from ..tokenizer import Tokenizer, Tokens

T = TypeVar("T")
Origins = NDArray[np.object_]  # (documents, 3): the file, the piece, and the place in the piece

# Stored cursors depend on both.
_GROUP_FILES = 16
_BLOCK_CHUNKS = 16

_CONNECTIONS = 4


@dataclass(frozen=True)
class Block:
    shelf: int
    number: int
    documents: list[Tokens]
    origins: Origins
    share: float  # of the whole source, estimated from sizes


def _shuffled(items: Sequence[T], *key: int) -> list[T]:
    return [items[index] for index in SeededGenerator(*key).permutation(len(items))]


def _dealt(items: list[T], most: int) -> list[list[T]]:
    """As few groups as hold the items, and of even sizes, so that none is a poor mix."""
    groups = -(-len(items) // most)
    return [items[start::groups] for start in range(groups)]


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
        # This shelf and the next. A source of one shelf is thus opened only once.
        self.pieces = lru_cache(2 * _GROUP_FILES)(self._pieces)

    def _pieces(self, file: SourceFile) -> list[Chunk]:
        return cut(file, self.settings, self.tokenizer)

    def blocks(
        self, *key: int, shelf: int = 0, block: int = 0, look_ahead: bool = False
    ) -> Generator[Block, None, None]:
        """One pass, in the order that the key gives, from a block onwards.

        With `look_ahead`, the next block is read and the next shelf opened in the meantime.
        """
        shelves = _dealt(_shuffled(self.source.files, *key), _GROUP_FILES)
        with cancelling_pool(_CONNECTIONS) as readers, cancelling_pool(1) as scout:
            scouted: list[Future[list[Chunk]]] = []
            for number in range(shelf, len(shelves)):
                wait(scouted)  # whatever failed there is tried again here
                pieces = list(chain.from_iterable(readers.map(self.pieces, shelves[number])))
                if look_ahead and number + 1 < len(shelves):
                    scouted = [scout.submit(self.pieces, file) for file in shelves[number + 1]]
                blocks = _dealt(_shuffled(pieces, *key, number), _BLOCK_CHUNKS)
                first = block if number == shelf else 0
                reads = (readers.map(Chunk.documents, each) for each in blocks[first:])
                for index, read in enumerate(_one_ahead(reads) if look_ahead else reads, first):
                    yield self._block(blocks[index], list(read), key, number, index)

    def _block(
        self,
        pieces: list[Chunk],
        read: list[list[Tokens]],
        key: Sequence[int],
        shelf: int,
        number: int,
    ) -> Block:
        documents = list(chain.from_iterable(read))
        origins = np.empty((len(documents), 3), object)
        counts = [len(each) for each in read]
        labels = np.array([(self._names[each.file.path], each.number) for each in pieces], object)
        origins[:, :2] = labels.repeat(counts, axis=0)
        origins[:, 2] = np.concatenate([np.arange(count) for count in counts])
        order = SeededGenerator(*key, shelf, number).permutation(len(documents))
        share = sum(piece.stored_bytes for piece in pieces) / self._bytes
        return Block(shelf, number, [documents[i] for i in order], origins[order], share)
