"""A sample is drawn from across a source, in one fixed order that no seed changes."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ..formats.chunks import Chunk, Documents
from ..network import cancelling_pool
from ..seeding import Purpose, SeededGenerator
from ..sources.files import SourceFile
from .corpus import CONNECTIONS, Corpus, shuffled

_CHUNKS = 64  # and files, where there are so many
_ENOUGH_TOKENS = 2**26  # of large chunks, only so much is read


@dataclass(frozen=True)
class Sample:
    chunks: list[Documents]
    order: list[tuple[int, int]]  # of all their documents, each as its chunk and its place there
    source_tokens: int  # in the whole source, with each document's end-of-text
    is_whole: bool


def _token_count(documents: Documents) -> int:
    return sum(map(len, documents.tokens)) + len(documents.tokens)


def draw_sample(corpus: Corpus, tokens: int) -> Sample:
    """Read at least so many tokens, unless the source has fewer."""
    if corpus.settings.version == 1:
        return _leading_blocks(corpus, tokens)
    files = shuffled(corpus.source.files, Purpose.HELD_OUT_ORDER)
    read: dict[tuple[str, int], Documents] = {}

    def read_once(chunk: Chunk) -> Documents:
        if (key := (chunk.file.path, chunk.number)) not in read:
            read[key] = chunk.read()
        return read[key]

    first = islice(corpus.stream(files[0]) if corpus.is_streamed else corpus.chunks(files[0]), 1)
    chunk_tokens = max(1, sum(_token_count(read_once(chunk)) for chunk in first))
    count = max(1, min(_CHUNKS, _ENOUGH_TOKENS // chunk_tokens))
    with cancelling_pool(CONNECTIONS) as pool:
        while True:
            picks = _picks(corpus, files[:count], count)
            chunks = list(pool.map(read_once, (chunk for pick in picks for chunk in pick.chunks)))
            is_whole = count >= len(files) and all(pick.is_whole for pick in picks)
            if is_whole or sum(map(_token_count, chunks)) >= tokens:
                break
            count *= 4
    # A document that stands for more unread ones comes early more often.
    weights = [pick.weight for pick in picks for _ in pick.chunks]
    lengths = [len(each.tokens) for each in chunks]
    keys = SeededGenerator(Purpose.HELD_OUT_ORDER, 1).uniform(sum(lengths)) / np.repeat(
        weights, lengths
    )
    places = [(chunk, place) for chunk, length in enumerate(lengths) for place in range(length)]
    estimate = sum(
        sum(_token_count(read_once(chunk)) for chunk in pick.chunks) / pick.share for pick in picks
    )
    if count < len(files):
        estimate *= sum(file.size for file in files) / max(1, sum(f.size for f in files[:count]))
    order = [places[number] for number in np.argsort(keys, kind="stable").tolist()]
    return Sample(chunks, order, round(estimate), is_whole)


@dataclass(frozen=True)
class _Pick:
    """These are the chunks that are read of one file."""

    chunks: list[Chunk]
    is_whole: bool
    weight: float = 1  # the file's chunks for each of these, where that is known

    @property
    def share(self) -> float:
        if self.is_whole:
            return 1
        return max(1, sum(chunk.stored_bytes for chunk in self.chunks)) / self.chunks[0].file.size


def _picks(corpus: Corpus, files: list[SourceFile], count: int) -> list[_Pick]:
    """Pick about so many chunks: at random, or from the front of files that are streamed.

    The choice goes by content alone, so that it is the same however the files are stored.
    """

    def front(file: SourceFile) -> _Pick:
        chunks = list(islice(corpus.stream(file), most := -(-count // len(files))))
        return _Pick(chunks, len(chunks) < most)

    with cancelling_pool(CONNECTIONS) as pool:
        if corpus.is_streamed:
            return list(pool.map(front, files))
        by_file = list(pool.map(corpus.chunks, files))
    picks, total = [], max(1, sum(map(len, by_file)))
    for number, chunks in enumerate(by_file):
        some = shuffled(chunks, Purpose.HELD_OUT_ORDER, 2, number)[
            : -(-count * len(chunks) // total)
        ]
        picks.append(_Pick(some, len(some) == len(chunks), len(chunks) / max(1, len(some))))
    return picks


def _leading_blocks(corpus: Corpus, tokens: int) -> Sample:
    """Read as `data.version` 1 does: the first blocks of an epoch, which are of 16 files."""
    chunks, seen, share = [], 0, 0.0
    with closing(corpus.blocks(Purpose.HELD_OUT_ORDER)) as blocks:
        for block in blocks:
            chunks.append(Documents(block.documents, block.text_bytes))
            seen, share = seen + _token_count(chunks[-1]), share + block.share
            if seen >= tokens:
                break
    is_whole = seen < tokens or share > 1 - 1e-9
    order = [(n, place) for n, each in enumerate(chunks) for place in range(len(each.tokens))]
    return Sample(chunks, order, seen if is_whole else round(seen / share), is_whole)
