"""Packing joins documents into one stream, and cuts the stream into windows."""

from dataclasses import dataclass

import numpy as np
import xxhash

from ..probes import Ids
from ..tokenizer import Tokens


@dataclass(frozen=True)
class Batch:
    inputs: Ids  # (rows, context)
    targets: Ids

    def digest(self) -> str:
        digest = xxhash.xxh3_64(self.inputs)  # type: ignore[arg-type]
        digest.update(self.targets)  # type: ignore[arg-type]
        return digest.hexdigest()


def joined(documents: list[Tokens], end_of_text: int) -> Tokens:
    """Put the documents in a row, each after an end-of-text."""
    if not documents:
        return np.empty(0, np.uint16)
    dtype = documents[0].dtype
    separator = np.array(end_of_text, dtype).tobytes()
    return np.frombuffer(separator.join([b"", *documents]), dtype)  # type: ignore[list-item]


def windows_of(tokens: Tokens, context: int) -> Tokens:
    """Cut (rows, context + 1) windows. Each one's last token is a target, and starts the next."""
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
