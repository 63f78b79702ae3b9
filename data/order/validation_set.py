"""A run stores its validation set, and so scores the same text whatever becomes of the source."""

from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError

from ..tokenizer import Tokenizer, Tokens
from .sampling import Sample
from .windows import joined

VALIDATION_SET_FILE = "validation_set.safetensors"


@dataclass(frozen=True)
class ValidationSet:
    """These are whole documents. Only part of the last is scored, and all of it is held out."""

    tokens: Tokens  # one document after the other, with no end-of-text
    lengths: NDArray[np.int64]
    text_bytes: NDArray[np.int64]  # of each document's own text

    @classmethod
    def of(cls, sample: Sample, tokens: int, tokenizer: Tokenizer) -> Self:
        """Take a sample's first documents, until they have so many tokens."""
        documents, sizes = [np.empty(0, tokenizer.dtype)], []
        for chunk, place in sample.order:
            read, known = sample.chunks[chunk]
            documents.append(read[place])
            sizes.append(tokenizer.byte_count(read[place]) if known is None else known[place])
            if (tokens := tokens - 1 - len(read[place])) <= 0:
                break
        lengths = np.array([len(each) for each in documents[1:]], np.int64)
        return cls(np.concatenate(documents), lengths, np.array(sizes, np.int64))

    @property
    def token_count(self) -> int:
        return len(self.tokens) + len(self.lengths)

    def split(self) -> list[Tokens]:
        return np.split(self.tokens, np.cumsum(self.lengths))[:-1]

    def joined(self, end_of_text: int, targets: int) -> Tokens:
        """Return the stream in which so many tokens are predicted, or as many as there are."""
        return joined(self.split(), end_of_text)[: targets + 1]

    def byte_count(self, targets: int, tokenizer: Tokenizer) -> float:
        """Return the bytes of text in that stream.

        A document that is cut counts by the share of its tokens' bytes that is before the cut.
        """
        ends = np.cumsum(self.lengths + 1)
        whole = int(np.searchsorted(ends, targets + 1, "right"))
        total = float(self.text_bytes[:whole].sum())
        if whole == len(ends):
            return total
        document = self.split()[whole]
        taken = document[: max(0, len(document) - (ends[whole] - targets - 1))]
        share = tokenizer.byte_count(taken) / max(1, tokenizer.byte_count(document))
        return total + share * int(self.text_bytes[whole])

    def encode(self) -> bytes:
        return safetensors.numpy.save(asdict(self) | {"checksum": self._checksum()})

    @classmethod
    def decode(cls, content: bytes | None) -> Self | None:
        """Return the stored set, or None if it is missing or damaged."""
        try:
            arrays = safetensors.numpy.load(content or b"")
            checksum, stored = arrays.pop("checksum"), cls(**arrays)
        except (SafetensorError, KeyError, TypeError):
            return None
        return stored if np.array_equal(checksum, stored._checksum()) else None

    def _checksum(self) -> NDArray[np.uint8]:
        content = b"".join(each.tobytes() for each in (self.tokens, self.lengths, self.text_bytes))
        return np.frombuffer(xxhash.xxh3_64_digest(content), np.uint8)
