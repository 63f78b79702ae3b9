"""This module reads the `.bin` token files of llm.c and modded-nanogpt.

256 little-endian int32s (magic number, version, token count, zeros), then the tokens, with an
end-of-text before each document.
"""

from functools import partial

import numpy as np

from ..errors import DataError
from ..settings import DataSettings
from ..sources.files import SourceFile
from ..tokenizer import Tokenizer, Tokens
from .chunks import Parts
from .text import MAX_DOCUMENT_CHARACTERS

_HEADER_BYTES = 1024
_TOKEN_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # GPT-2's and Llama 3's
_CHUNK_TOKENS = 2**19  # stored cursors depend on it
_READ_ON_TOKENS = 2**14


def parts(file: SourceFile, settings: DataSettings, tokenizer: Tokenizer) -> Parts:
    header = file.read(0, 12, settings.outage_minutes).ljust(12, b"\0")
    magic, version, count = np.frombuffer(header, "<i4").tolist()
    if (magic, version) not in _TOKEN_TYPES:
        raise DataError("it does not start with the header of an llm.c token file")
    dtype = np.dtype(_TOKEN_TYPES[magic, version])
    if file.size != _HEADER_BYTES + count * dtype.itemsize:
        raise DataError(f"its header promises {count:,} tokens, and it has {file.size:,} bytes")

    def read(start: int, length: int) -> Tokens:
        offset = _HEADER_BYTES + start * dtype.itemsize
        content = file.read(offset, offset + length * dtype.itemsize, settings.outage_minutes)
        tokens = np.frombuffer(content, dtype)
        if len(tokens) and tokens.max() >= tokenizer.text_vocab_size:
            raise DataError(f"it has token {tokens.max()}, which data.tokenizer does not")
        return tokens.astype(tokenizer.dtype, copy=False)

    def documents(start: int) -> list[Tokens]:
        """Return the documents that start in the chunk, following the last past the chunk's end."""
        tokens = read(start, _CHUNK_TOKENS)
        marks = np.flatnonzero(tokens == tokenizer.end_of_text).tolist()
        if start == 0:
            marks.insert(0, -1)  # a file may begin in the middle of a document
        if not marks:
            return []
        while len(more := read(start + len(tokens), max(_READ_ON_TOKENS, len(tokens) - marks[-1]))):
            ends = np.flatnonzero(more == tokenizer.end_of_text)
            tokens = np.concatenate([tokens, more[: ends[0]] if len(ends) else more])
            if len(ends):
                break
            if len(tokens) - marks[-1] > MAX_DOCUMENT_CHARACTERS:
                raise DataError(
                    f"it goes {MAX_DOCUMENT_CHARACTERS:,} tokens without an end-of-text; "
                    "was it made with data.tokenizer?"
                )
        return [tokens[a + 1 : b] for a, b in zip(marks, [*marks[1:], len(tokens)], strict=True)]

    for start in range(0, count, _CHUNK_TOKENS):
        yield min(_CHUNK_TOKENS, count - start), partial(documents, start)
