"""This module reads the `.bin` token files of llm.c, modded-nanogpt, nanoGPT and Megatron.

llm.c's start with 256 little-endian int32s: a magic number, a version, the token count and zeros.
nanoGPT's are the tokens alone. So are Megatron's, with the documents' places in an `.idx` beside.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer, Tokens
from .chunks import Fetched, Parts
from .text import MAX_DOCUMENT_CHARACTERS

_HEADER_BYTES = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # GPT-2's and Llama 3's
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Stored cursors depend on these two.
_CHUNK_TOKENS = 2**19
_PASSAGE_TOKENS = 2**11
_READ_ON_TOKENS = 2**14
_SAMPLE_TOKENS = 2**17  # what is looked at to check a guess


@dataclass(frozen=True)
class _TokenFile:
    file: SourceFile
    settings: DataSettings
    tokenizer: Tokenizer
    dtype: np.dtype[Any]
    offset: int = 0

    def __len__(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize

    def read(self, start: int, length: int) -> Tokens:
        first, last = (self.offset + at * self.dtype.itemsize for at in (start, start + length))
        tokens = np.frombuffer(
            self.file.read(first, last, self.settings.outage_minutes), self.dtype
        )
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.tokenizer.text_vocab_size:
            raise DataError(f"it has token {tokens.max()}, which data.tokenizer does not")
        return tokens.astype(self.tokenizer.dtype, copy=False)


def parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts:
    start = file.read(0, 2**12, settings.outage_minutes)
    magic, version, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    opened = partial(_TokenFile, file, settings, tokenizer)
    if (magic, version) in _LLM_C_TYPES:
        tokens = opened(np.dtype(_LLM_C_TYPES[magic, version]), _HEADER_BYTES)
        if file.size != _HEADER_BYTES + count * tokens.dtype.itemsize:
            raise DataError(f"its header promises {count:,} tokens, and it has {file.size:,} bytes")
    elif index := file.beside(".idx", settings.outage_minutes):
        return _by_index(index, opened, settings.outage_minutes)
    else:
        tokens = opened(_guess_type(start, tokenizer))
        if file.size % tokens.dtype.itemsize:
            raise DataError(f"it has no header, and its size is not that of {tokens.dtype} tokens")
    is_separated = settings.version == 1 or _check_sample(tokens)
    documents = _between_ends if is_separated else _passages
    starts = range(0, len(tokens), _CHUNK_TOKENS)
    return [(min(_CHUNK_TOKENS, len(tokens) - at), partial(documents, tokens, at)) for at in starts]


def _guess_type(start: bytes, tokenizer: Tokenizer) -> np.dtype[Any]:
    """Return the widest type under which the first bytes are all ids: wide ids are mostly zeros."""
    for dtype in map(np.dtype, ("<u8", "<u4")):
        ids = np.frombuffer(start, dtype, len(start) // dtype.itemsize)
        if len(ids) and ids.max() < tokenizer.text_vocab_size:
            return dtype
    return np.dtype("<u2")


def _check_sample(tokens: _TokenFile) -> bool:
    """Check the tokenizer and its end-of-text against the first tokens. Say if they have one."""
    sample, tokenizer = tokens.read(0, _SAMPLE_TOKENS), tokens.tokenizer
    counts = np.bincount(sample, minlength=tokenizer.text_vocab_size)
    ends = counts[tokenizer.end_of_text]
    if not ends and len(sample) > 1000 and 16 * int(sample.max()) < len(counts):
        raise DataError(
            f"its ids go only up to {sample.max()}, so another tokenizer has made it; "
            "name that one in data.tokenizer"
        )
    others = tokenizer.possible_ends
    name = max(others, key=lambda name: counts[others[name]], default=None)
    if name and not tokens.settings.end_of_text and counts[others[name]] > 10 * ends:
        raise DataError(
            f"its documents seem to be separated by {name}, and not by {tokenizer.end_name}; "
            "name the separator in data.end_of_text"
        )
    return bool(ends)


def _split(tokens: Tokens, end_of_text: int) -> list[Tokens]:
    marks = np.flatnonzero(tokens == end_of_text).tolist()
    return [tokens[a + 1 : b] for a, b in zip([-1, *marks], [*marks, len(tokens)], strict=True)]


def _between_ends(file: _TokenFile, start: int) -> Fetched:
    """Return the documents that start in the chunk, following the last past the chunk's end."""
    tokens, end = file.read(start, _CHUNK_TOKENS), file.tokenizer.end_of_text
    documents = _split(tokens, end)[bool(start) :]  # only a file's first may have no mark before it
    read_to = start + len(tokens)
    while documents and len(more := file.read(read_to, max(_READ_ON_TOKENS, len(documents[-1])))):
        rest, *following = _split(more, end)
        documents[-1], read_to = np.concatenate([documents[-1], rest]), read_to + len(more)
        if following:
            break
        if len(documents[-1]) > MAX_DOCUMENT_CHARACTERS:
            raise DataError(
                f"it goes {MAX_DOCUMENT_CHARACTERS:,} tokens without an end-of-text; "
                "was it made with data.tokenizer?"
            )
    return Fetched(documents)


def _passages(file: _TokenFile, start: int) -> Fetched:
    """Cut running text, so that it can be shuffled and held out from."""
    pieces = _split(file.read(start, _CHUNK_TOKENS), file.tokenizer.end_of_text)
    size = _PASSAGE_TOKENS
    return Fetched([each[at : at + size] for each in pieces for at in range(0, len(each), size)])


def _by_index(
    index: SourceFile, opened: Callable[[np.dtype[Any]], _TokenFile], minutes: float
) -> Parts:
    """Cut by Megatron's index: sequences' lengths, their places, and each document's first."""
    header = index.read(0, _INDEX_HEADER.size, minutes).ljust(_INDEX_HEADER.size)
    magic, version, code, sequences, edges = _INDEX_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise DataError(f"{index.path} is not Megatron's index of a token file")
    tokens = opened(np.dtype(_MEGATRON_TYPES[code]))
    places_at = _INDEX_HEADER.size + 4 * sequences

    def numbers(at: int, count: int, dtype: str = "<i8") -> Any:
        return np.frombuffer(index.read(at, at + count * np.dtype(dtype).itemsize, minutes), dtype)

    def starts(first: int, last: int) -> Any:
        """Return where these sequences start, in tokens. The one after the last is at the end."""
        places = numbers(places_at + 8 * first, min(last + 1, sequences) - first)
        return np.append(places // tokens.dtype.itemsize, len(tokens))[: last + 1 - first]

    def documents(first: int, count: int) -> Fetched:
        firsts = numbers(places_at + 8 * (sequences + first), min(count + 1, edges - first))
        cuts = starts(int(firsts[0]), int(firsts[-1]))[firsts - firsts[0]]
        read = np.split(tokens.read(int(cuts[0]), int(cuts[-1] - cuts[0])), cuts[1:-1] - cuts[0])
        return Fetched([d for each in read for d in _split(each, tokens.tokenizer.end_of_text)])

    is_whole = index.size >= places_at + 8 * (sequences + edges)
    last = np.diff(starts(sequences - 1, sequences)) if is_whole and sequences else None
    if last is None or last != numbers(places_at - 4, 1, "<i4"):
        raise DataError(f"it is not of the size that {index.path} gives")
    _check_sample(tokens)
    count = max(1, _CHUNK_TOKENS * edges // max(1, len(tokens)))
    firsts = range(0, edges - 1, count)
    return [(min(count, edges - 1 - at), partial(documents, at, count)) for at in firsts]
